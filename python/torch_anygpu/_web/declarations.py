"""The TypeScript types of an export."""

import json
from typing import Any

import torch

from . import ASSETS

ARRAYS = {
    torch.bool: "Uint8Array",
    torch.uint8: "Uint8Array",
    torch.int8: "Int8Array",
    torch.int16: "Int16Array",
    torch.int32: "Int32Array",
    torch.int64: "BigInt64Array",
    torch.float16: "Uint16Array",
    torch.bfloat16: "Uint16Array",
    torch.float32: "Float32Array",
    torch.complex64: "Float32Array",
}
_Port = dict[str, Any]  # as the manifest has it


def _typed(port: _Port, is_input: bool) -> str:
    array = ARRAYS[getattr(torch, port["dtype"])]
    wider = " | Int32Array" if is_input and array == "BigInt64Array" else ""
    return f"{array}{wider} /* {list(port['shape'])} */"


def _listed(ports: list[_Port], prefix: str) -> str:
    return ", ".join(f"{prefix}{i}: {_typed(port, prefix == 'input')}" for i, port in enumerate(ports))


def _named(ports: list[_Port], is_input: bool) -> str:
    fields = (f"{json.dumps(port['name'])}: {_typed(port, is_input)}" for port in ports if "name" in port)
    return f"{{ {', '.join(fields)} }}"


def _signatures(name: str, variant: dict[str, Any]) -> list[str]:
    inputs, outputs = variant["inputs"], variant["outputs"]
    result = f"[{_listed(outputs, 'output')}]"
    if any("name" in port for port in outputs):
        result += f" & {_named(outputs, False)}"
    forms = [_listed(inputs, "input")]
    if inputs and all("name" in port for port in inputs):
        forms.append(f"inputs: {_named(inputs, True)}")
    return [f"{name}({form}): Promise<{result}>;" for form in forms]


def declarations(variants: list[dict[str, Any]]) -> str:
    first = [x for x in variants if x["name"] == variants[0]["name"]]
    run = "\n  ".join(line for x in first for line in _signatures("run", x))
    functions = "\n    ".join(line for x in variants for line in _signatures(json.dumps(x["name"]), x))
    before, rest = (ASSETS / "model.d.ts.in").read_text().split("@RUN@")
    return before + run + rest.replace("@FUNCTIONS@", functions)
