"""Whether there is CUDA. The first library that is told so gets CUDA's names installed."""

import functools
from typing import Any

import torch
from torch._guards import TracingContext

from torch_anygpu import _choice, _integrations
from torch_anygpu._patching import Function, replace, wrapped

from . import audience, names
from .callers import caller

anygpu = torch.get_device_module("anygpu")

DENIALS = {"is_available": False, "device_count": 0, "is_initialized": False}


@functools.cache
def install() -> None:
    for name in DENIALS:
        _install_one(name, may_admit=name != "is_initialized" and _integrations.are_on())


def _install_one(name: str, may_admit: bool) -> None:
    ours = getattr(anygpu, name)

    def answer(original: Function) -> Any:
        module = caller()
        if not audience.is_told(module):
            # With the names installed, a usable CUDA is out of reach.
            real = DENIALS[name] if _choice.stands_for_cuda else original()
            # Code that is being traced must not change under the tracer.
            if real or not may_admit or TracingContext.try_get() is not None:
                return real
            audience.admit(module)
            if not audience.is_told(module):
                return real
        names.install()
        return ours()

    @replace("torch.cuda", name)
    def constant(original: Function) -> Any:
        question = wrapped(original, answer)
        question._dynamo_marked_constant = True  # so that Dynamo calls it, and does not trace it
        return question
