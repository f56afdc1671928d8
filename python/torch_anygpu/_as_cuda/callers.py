"""Who is asking.

A script and PyTorch ask the same questions and need different answers, so only the asking module tells them
apart. This is the one place that looks at it.
"""

import opcode
import sys
from types import FrameType

from .audience import is_told

_WRAPPERS = ("torch_anygpu._as_cuda.", "torch_anygpu._patching")
_TRACER = ("torch._dynamo.variables", "torch._dynamo.symbolic_convert")


def caller(helpers: tuple[str, ...] = ()) -> str:
    """The module from which the call comes, perhaps by way of the modules `helpers`."""
    frame = sys._getframe()
    while (module := frame.f_globals.get("__name__") or "").startswith(_WRAPPERS + helpers) and frame.f_back:
        frame = frame.f_back
    return (module.startswith(_TRACER) and _traced_module(frame)) or module


def is_script(helpers: tuple[str, ...] = ()) -> bool:
    """Whether the call comes from code that is told that there is CUDA."""
    return is_told(caller(helpers))


def _traced_module(frame: FrameType) -> str | None:
    """The module for which Dynamo evaluates an expression, so that it gets eager mode's answer."""
    # Dynamo reads an attribute of traced code with `getattr`, and one for its own use with a dot.
    if opcode.opname[frame.f_code.co_code[frame.f_lasti]] == "LOAD_ATTR":
        return None
    tracer = getattr(sys.modules["torch._dynamo.symbolic_convert"].tls, "current_tx", None)
    return None if tracer is None else str(tracer.output.current_tx.f_globals.get("__name__"))
