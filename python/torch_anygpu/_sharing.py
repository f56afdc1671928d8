"""Storages that torch.multiprocessing sends to other processes. They share their memory, as CUDA's do."""

import os
import pickle
import warnings
import weakref
from multiprocessing import reduction
from typing import Any

import torch
from torch.multiprocessing.reductions import SharedCache, StorageWeakRef, reduce_storage

import torch_anygpu
from torch_anygpu._patching import Function, around, extend


class _Descriptor:
    """The file descriptor of a segment of shared memory."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __reduce__(self) -> tuple[Function, tuple[Any, ...]]:
        return _receive_descriptor, (reduction.DupFd(self.number),)


# A new process can inherit each descriptor only once, so pickle must meet the same object again.
_being_sent: weakref.WeakValueDictionary[int, _Descriptor] = weakref.WeakValueDictionary()
# By their address in shared memory, so that one which arrives again is the same storage.
_storages = SharedCache()


def install() -> None:
    extend("multiprocessing.reduction", "ForkingPickler._extra_reducers")(
        lambda reducers: reducers.update({torch.UntypedStorage: _reduce_storage})
    )
    around("torch", "UntypedStorage.share_memory_")(_share_memory)
    around("torch", "UntypedStorage.is_shared")(_is_shared)


def _can_share(storage: torch.UntypedStorage) -> bool:
    return bool(torch.ops.anygpu.can_share(storage.device.index))


def _why_not(storage: torch.UntypedStorage) -> str:
    name = torch.get_device_module("anygpu").get_device_name(storage.device)
    return (
        f"anygpu cannot share the memory of {name} between processes, because its driver lacks "
        "VK_KHR_external_memory_fd, as all on Windows and macOS do."
    )


def _share_memory(original: Function, storage: torch.UntypedStorage) -> Any:
    if storage.device.type != "anygpu":
        return original(storage)
    if not _can_share(storage):
        raise RuntimeError(f"{_why_not(storage)} Share a tensor on the CPU instead.")
    if storage.nbytes() > 0:
        torch.ops.anygpu.share(storage)
    return storage


def _is_shared(original: Function, storage: torch.UntypedStorage) -> Any:
    if storage.device.type != "anygpu":
        return original(storage)
    return torch.ops.anygpu.is_shared(storage) if storage.nbytes() > 0 else _can_share(storage)


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    if storage.device.type != "anygpu":
        return reduce_storage(storage)
    gpu = storage.device.index, torch.ops.anygpu.identities()[storage.device.index]
    if storage.nbytes() == 0:
        return _rebuild_copy, (gpu, pickle.dumps(torch.empty(0, dtype=torch.uint8)))
    if not _can_share(storage):
        warnings.warn(
            f"{_why_not(storage)} The other process gets a copy, and neither sees the other's changes.",
            stacklevel=1,
        )
        content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu()
        return _rebuild_copy, (gpu, pickle.dumps(content))
    number, address = torch.ops.anygpu.share(storage)
    _storages[tuple(address)] = StorageWeakRef(storage)
    return _rebuild_shared, (gpu, _being_sent.setdefault(number, _Descriptor(number)), address)


def _receive_descriptor(sent: Any) -> _Descriptor:
    descriptor = _Descriptor(sent.detach())
    weakref.finalize(descriptor, os.close, descriptor.number)
    return descriptor


def _index_here(index: int, identity: str) -> int | None:
    """The processes may see different GPUs, or see them in another order."""
    torch_anygpu._register()
    same = [place for place, one in enumerate(torch.ops.anygpu.identities()) if one == identity]
    return index if index in same else next(iter(same), None)


def _rebuild_copy(gpu: tuple[int, str], content: bytes) -> torch.UntypedStorage:
    index = _index_here(*gpu)
    tensor: torch.Tensor = pickle.loads(content)
    return tensor.to("anygpu" if index is None else f"anygpu:{index}").untyped_storage()


def _rebuild_shared(gpu: tuple[int, str], descriptor: _Descriptor, address: list[int]) -> Any:
    index = _index_here(*gpu)
    if index is None:
        raise RuntimeError(
            f"A tensor was sent from anygpu:{gpu[0]} of another process, but this process does not have "
            "that GPU with the same driver. Make it visible here, or send a tensor on the CPU."
        )
    known = _storages.get(tuple(address))
    storage = known and torch.UntypedStorage._new_with_weak_ptr(known.cdata)
    # A storage that has been resized since is no longer in that memory.
    if (
        storage is None
        or not torch.ops.anygpu.is_shared(storage)
        or torch.ops.anygpu.share(storage)[1] != address
    ):
        storage = torch.ops.anygpu.open_shared(index, descriptor.number, address)
        _storages[tuple(address)] = StorageWeakRef(storage)
    return storage
