"""Who is told that anygpu is CUDA.

A script must be, or it would keep to the CPU. PyTorch and the integrated libraries must not: they have a path
for anygpu, and theirs for CUDA needs the real one. Both ask the same questions, so only the asking module
tells them apart. This is the one place that looks at it.
"""

import opcode
import sys
from types import FrameType

from torch_anygpu import _integrations

_KNOW_ANYGPU = {"torch", "triton", "torch_anygpu"} | (
    set(_integrations.FILE_OF_LIBRARY) if _integrations.are_on() else set()
)
_WRAPPERS = ("torch_anygpu._as_cuda.", "torch_anygpu._patching")
_TRACER = ("torch._dynamo.variables", "torch._dynamo.symbolic_convert")


def is_script(helpers: tuple[str, ...] = ()) -> bool:
    """Whether the call comes from code that knows only CUDA, perhaps by way of the modules `helpers`."""
    frame = sys._getframe()
    while (module := frame.f_globals.get("__name__") or "").startswith(_WRAPPERS + helpers) and frame.f_back:
        frame = frame.f_back
    if module.startswith(_TRACER):
        module = _traced_module(frame) or module
    return knows_only_cuda(module)


def knows_only_cuda(module: str) -> bool:
    return module.partition(".")[0] not in _KNOW_ANYGPU


def _traced_module(frame: FrameType) -> str | None:
    """The module for which Dynamo evaluates an expression, so that it gets eager mode's answer."""
    # Dynamo reads an attribute of traced code with `getattr`, and one for its own use with a dot.
    if opcode.opname[frame.f_code.co_code[frame.f_lasti]] == "LOAD_ATTR":
        return None
    tracer = getattr(sys.modules["torch._dynamo.symbolic_convert"].tls, "current_tx", None)
    return None if tracer is None else str(tracer.output.current_tx.f_globals.get("__name__"))
