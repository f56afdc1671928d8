"""Sparse tensors in the format that `torch.save` wrote before it used zip files.

PyTorch saves an added device's sparse tensor as one on the CPU, and moves it back while it unpickles. In this
format the elements are read only after that, so they are moved once more at the end.
"""

from contextvars import ContextVar
from typing import Any

import torch

from torch_anygpu._patching import Function, around, extend

# The tensors of the file that is being loaded: on the device, and on the CPU.
_moved_early: ContextVar[list[tuple[torch.Tensor, torch.Tensor]]] = ContextVar("moved_early")


def install() -> None:
    around("torch._utils", "_rebuild_device_tensor_from_cpu_tensor")(_note_move)
    around("torch.serialization", "_legacy_load")(_load_and_move_again)
    # An earlier torch.load has listed the function that is now wrapped.
    extend("torch._weights_only_unpickler", "_get_allowed_globals")(lambda listed: listed.cache_clear())


def _note_move(original: Function, on_cpu: torch.Tensor, *arguments: Any) -> Any:
    moved = original(on_cpu, *arguments)
    if moved.device.type == "anygpu" and on_cpu.is_cpu and on_cpu.layout != torch.strided:
        _moved_early.get([]).append((moved, on_cpu))
    return moved


def _load_and_move_again(original: Function, *arguments: Any, **options: Any) -> Any:
    token = _moved_early.set([])
    try:
        loaded = original(*arguments, **options)
        for moved, on_cpu in _moved_early.get():
            for part, source in zip(_parts(moved.detach()), _parts(on_cpu), strict=True):
                part.data.copy_(source)
        return loaded
    finally:
        _moved_early.reset(token)


def _parts(sparse: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if sparse.layout == torch.sparse_coo:
        return sparse._indices(), sparse._values()
    if sparse.layout in (torch.sparse_csr, torch.sparse_bsr):
        return sparse.crow_indices(), sparse.col_indices(), sparse.values()
    return sparse.ccol_indices(), sparse.row_indices(), sparse.values()
