"""The signatures that the npm package declares, and PyTorch's own."""

import ast
import functools
import inspect
import json
import re
from pathlib import Path
from typing import NamedTuple

import torch

REQUIRED = inspect.Parameter.empty

# Each callable under its path, with its signatures.
CATALOGUE = """
const catalogue = new Map();
function gather(space, prefix) {
  for (const name of Object.getOwnPropertyNames(space)) {
    const { value } = Object.getOwnPropertyDescriptor(space, name), path = `${prefix}.${name}`;
    if (value?.[Symbol.toStringTag] === "Module") gather(value, path);
    if (typeof value !== "function" || name === "constructor") continue;
    catalogue.set(path, { value, signatures: value.signatures ?? [value.signature ?? []].flat() });
    for (const [method, one] of Object.entries(Object.hasOwn(value, "methods") ? value.methods : {}))
      catalogue.set(`${path}.${method}`, { signatures: [one] });
  }
}
gather(torch, "torch");
gather(torch.Tensor.prototype, "torch.Tensor");
"""


class Parameter(NamedTuple):
    name: str
    default: object = REQUIRED
    is_positional: bool = True
    is_honoured: bool = True
    takes_rest: bool = False


def parsed(text):
    parameters, is_positional = [], True
    for part in filter(None, text[1 : text.index(")")].split(", ")):
        if part == "*":
            is_positional = False
            continue
        dots, name, kind, default = re.fullmatch(r"(\.\.\.)?(\w+)(?:: (.+?))?(?: = (.+))?", part).groups()
        value = json.loads(default.replace("'", '"')) if default else REQUIRED
        parameters.append(Parameter(name, value, is_positional, bool(kind), bool(dots)))
    return parameters


def declared(project):
    """By path, the parameters of each overload."""
    listing = """console.log(JSON.stringify(
      [...catalogue].map(([path, { signatures }]) => [path, signatures.map((one) => one.text)])));"""
    texts = json.loads(project.run(CATALOGUE + listing, opens=False))
    return {path: [parsed(text) for text in overloads] for path, overloads in texts}


def of_python(function):
    return [
        Parameter(one.name, one.default, one.kind not in (one.KEYWORD_ONLY, one.VAR_KEYWORD))
        for one in inspect.signature(function).parameters.values()
    ]


def of_schema(schema):
    return [
        Parameter(one.name, one.default_value if one.has_default_value() else REQUIRED, not one.kwarg_only)
        for one in schema.arguments
    ]


def of_stub(arguments):
    def value(node):
        return (
            ast.literal_eval(node) if isinstance(node, ast.Constant | ast.UnaryOp | ast.Tuple) else REQUIRED
        )

    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    named = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return [
        *(Parameter(one.arg, value(node)) for one, node in zip(positional, defaults, strict=True)),
        *(Parameter(one.arg, value(node), is_positional=False) for one, node in named),
    ]


@functools.cache
def stubs(file, owner=None):
    body = ast.parse((Path(torch.__file__).parent / file).read_text()).body
    if owner:
        (body,) = [node.body for node in body if isinstance(node, ast.ClassDef) and node.name == owner]
    return [node for node in body if isinstance(node, ast.FunctionDef)]


STUBS = {"torch": ["_C/_VariableFunctions.pyi"], "torch.Tensor": ["_C/__init__.pyi", "TensorBase"]}


def pytorchs(path):
    """A callable's overloads: its signature if it is written in Python, and else its stubs and schemas."""
    space, name = path.replace(".Scheduler.", ".LRScheduler.").rsplit(".", 1)
    owner = eval(space)
    function = getattr(owner, name, None)
    if isinstance(function, type) and issubclass(function, torch.nn.RNNBase):
        return [of_python(torch.nn.RNNBase)[1:]]
    if isinstance(function, type) or (inspect.isfunction(function) and "max_pool" not in name):
        overloads = [of_python(function)[isinstance(owner, type) and owner is not torch.Tensor :]]
    else:
        overloads = [
            of_stub(one.args) for one in stubs(*STUBS.get(space, ["nn/functional.pyi"])) if one.name == name
        ]
        prefix = {"torch.fft": "fft_", "torch.linalg": "linalg_"}.get(space, "")
        operator = getattr(torch.ops.aten, prefix + name.replace("logsigmoid", "log_sigmoid"), None)
        overloads += [of_schema(schema) for schema in operator._schemas.values()] if operator else []
    return [[one._replace(name="input") if one.name == "self" else one for one in each] for each in overloads]
