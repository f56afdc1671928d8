"""Code that was written for CUDA: its names, made to mean anygpu."""

import os

from torch_anygpu import _AS_CUDA_VARIABLE

from . import audience, forwarding, names, questions


def install() -> None:
    """For the whole program, and the processes that it starts."""
    os.environ[_AS_CUDA_VARIABLE] = "1"
    audience.is_whole_program = True
    offer()
    names.install()


def offer(*libraries: str) -> None:
    """For a library that asks whether there is CUDA, if `audience` admits it, as it does `libraries`."""
    audience.invited.update(libraries)
    questions.install()
    forwarding.install()
