"""The end of a process: it waits for the GPU, and fails if an operation has and nobody was told."""

import atexit
import os
import sys
from multiprocessing import util

import torch


def install() -> None:
    # A driver that is still running kernels can also crash while its library is unloaded.
    atexit.register(torch.ops.anygpu.finish)
    # A forked worker runs only multiprocessing's own handlers, of which the lowest priority comes last.
    util.register_after_fork(install, lambda _: util.Finalize(None, _finish_worker, exitpriority=-1000))


def _finish_worker() -> None:
    if not torch.ops.anygpu.finish():
        sys.stdout.flush()
        os._exit(1)
