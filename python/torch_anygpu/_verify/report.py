"""The text of a ParityError: where the call came from, its operands, and a script that repeats it."""

import sys
import sysconfig
import tempfile
import threading
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path

from .. import ParityError
from .call import Call, extent
from .judging import Disagreement

_MOST_NUMBERS_IN_A_SCRIPT = 200
_FRAMEWORK = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<frozen")
_LIBRARIES = (*_FRAMEWORK, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))


def users_line(thread: int) -> str:
    """Backward runs on a thread of its own, so `thread`, which started verifying, is searched too."""
    frames = sys._current_frames()
    stack = [
        f
        for key in (thread, threading.get_ident())
        if key in frames
        for f in traceback.extract_stack(frames[key])
    ]
    for foreign in _LIBRARIES, _FRAMEWORK, ():
        if own := [frame for frame in stack if not frame.filename.startswith(foreign)]:
            break
    node = torch._C._current_autograd_node()
    return f"{own[-1].filename}:{own[-1].lineno}: {own[-1].line}" + (f" (in {node.name()})" if node else "")


def _layout(x: Tensor) -> str:
    return f"shape {list(x.shape)}, strides {list(x.stride())}, offset {x.storage_offset()}, {x.dtype}"


def _reached(views: list[Tensor]) -> Tensor:
    """The storage of `views`, as far as they reach."""
    whole = torch.empty(0, dtype=views[0].dtype, device="cpu").set_(views[0].untyped_storage())
    return whole[: max(int(x.storage_offset()) + extent(x) for x in views)].clone()


def script_for(call: Call, devices: list[torch.device], device: torch.device) -> str:
    """`call` is on the host, and `devices` are where its tensors were. Large ones are saved in a file."""
    keys = [(x.untyped_storage()._cdata, x.dtype) for x in call.tensors()]
    storages, homes = list(dict.fromkeys(keys)), dict(zip(keys, devices, strict=True))
    data = [
        _reached([x for x, its in zip(call.tensors(), keys, strict=True) if its == key]) for key in storages
    ]
    lines = ["from math import inf, nan", "import torch, torch_anygpu"]
    lines += ["torch_anygpu.enable()"] * (device.type == "anygpu")
    if sum(x.numel() for x in data) <= _MOST_NUMBERS_IN_A_SCRIPT:
        sources = [f"torch.tensor({_literal(x.tolist())}, dtype={x.dtype})" for x in data]
    else:
        with tempfile.NamedTemporaryFile(prefix="anygpu-verify-", suffix=".pt", delete=False) as file:
            torch.save(data, file)
        lines.append(f"saved = torch.load({file.name!r})")
        sources = [f"saved[{number}]" for number in range(len(data))]
    lines += [f"data{number} = {sources[number]}.to('{homes[key]}')" for number, key in enumerate(storages)]

    def operand(x: Any) -> str:
        if isinstance(x, list | tuple):
            return f"[{', '.join(map(operand, x))}]"
        if not isinstance(x, Tensor):
            return _literal(x)
        number = storages.index((x.untyped_storage()._cdata, x.dtype))
        view = f"data{number}.as_strided({list(x.shape)}, {list(x.stride())}, {x.storage_offset()})"
        return view + ".conj()" * x.is_conj() + "._neg_view()" * x.is_neg()

    arguments = ", ".join(f"{name}={operand(x)}" for name, x in call.given.items())
    return "\n".join(
        [*lines, "with torch_anygpu.verify():", f"    torch.ops.{call.operator}({arguments})", ""]
    )


def _literal(x: Any) -> str:
    if isinstance(x, list):
        return f"[{', '.join(map(_literal, x))}]"
    if isinstance(x, complex):
        return f"complex({x.real}, {x.imag})"
    return f"torch.{x!r}" if isinstance(x, torch.device) else repr(x)


def error_for(call: Call, found: Disagreement, location: str, script: str) -> ParityError:
    operands = [
        f"  {name}{keystr(path)}: {_layout(x)}"
        for name, argument in call.given.items()
        for path, x in tree_leaves_with_path(argument)
        if isinstance(x, Tensor)
    ]
    error = ParityError(
        "\n".join(
            [
                f"{call.operator} disagrees with the CPU in {found.result}: {found.detail}",
                f"Called from {location}",
                "Operands:",
                *operands,
                "To reproduce it:\n",
                script,
            ]
        )
    )
    error.operator, error.location, error.script = str(call.operator), location, script
    return error
