"""All that makes "cuda" mean anygpu. It is never undone."""

import threading

from torch_anygpu import _choice

_lock = threading.RLock()  # a library may ask for CUDA in any thread


def install() -> None:
    from . import arguments, cuda_module, identity, operators, tensor_types

    with _lock:
        if not _choice.stands_for_cuda:
            _choice.stands_for_cuda = True
            for part in arguments, cuda_module, tensor_types, identity, operators:
                part.install()
