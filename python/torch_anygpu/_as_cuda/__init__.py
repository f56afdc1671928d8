"""Scripts written for CUDA: its names, made to mean anygpu."""

import os

from torch_anygpu import _AS_CUDA_VARIABLE, _choice

from . import arguments, cuda_module, identity, operators


def install() -> None:
    if not _choice.stands_for_cuda:
        _choice.stands_for_cuda = True
        os.environ[_AS_CUDA_VARIABLE] = "1"
        arguments.install()
        cuda_module.install()
        identity.install()
        operators.install()
