"""Copies of a sample's arguments: on another device, in another layout, in a wider dtype, or disturbed."""

import torch
from torch.utils._pytree import tree_map, tree_map_only

WIDER = {
    torch.float8_e4m3fn: torch.float64,
    torch.float8_e4m3fnuz: torch.float64,
    torch.float8_e5m2: torch.float64,
    torch.float8_e5m2fnuz: torch.float64,
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex32: torch.complex128,
    torch.complex64: torch.complex128,
}


def whole(tensor):
    """The bytes of a tensor's storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def surroundings(tensor):
    """The bytes of a tensor's storage, with the tensor's own cleared."""
    storage = whole(tensor).to("cpu", copy=True).view(-1, tensor.itemsize)
    places = torch.arange(len(storage)).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    storage[places] = 0
    return storage


def moved(arguments, device):
    """Strides, offsets, lazy conjugation and shared storages all stay as they are."""
    storages, tensors = {}, {}

    def copy(tensor):
        if tensor.layout != torch.strided:
            return tensor.detach().to(device, copy=True)
        key = tensor.untyped_storage()._cdata
        if key not in storages:
            storages[key] = whole(tensor).to(device, copy=True).untyped_storage()
        twin = torch.empty(0, dtype=tensor.dtype, device=device)
        twin.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
        torch._C._set_conj(twin, tensor.is_conj())
        torch._C._set_neg(twin, tensor.is_neg())
        return twin

    def move(value):
        if isinstance(value, torch.device | str):
            return device if str(value).partition(":")[0] in ("cpu", "cuda") else value
        if not isinstance(value, torch.Tensor) or value.is_meta:
            return value
        if id(value) not in tensors:
            tensors[id(value)] = copy(value).requires_grad_(value.requires_grad)
        return tensors[id(value)]

    return tree_map(move, arguments)


def _surround(shape, tensor):
    return torch.full(shape, 7, dtype=torch.uint8).to(tensor.dtype)


def offset(tensor):
    return _surround([tensor.numel() + 5], tensor)[3:-2].view(tensor.shape)


def gapped(tensor):
    around = _surround([*tensor.shape[:-1], 2 * tensor.shape[-1] + 3] if tensor.dim() else [2], tensor)
    return around[..., 1:-2:2] if tensor.dim() else around[1]


def permuted(tensor):
    """Images become channels-last."""
    first = min(tensor.dim() // 3, 1)
    if tensor.dim() < 2:
        return offset(tensor)
    return _surround(tensor.movedim(first, -1).shape, tensor).movedim(-1, first)


LAYOUTS = [offset, gapped, permuted]


def laid_out(arguments, layout):
    def change(tensor):
        if tensor.layout != torch.strided:
            return tensor
        return layout(tensor).copy_(tensor.detach()).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, change, arguments)


def widened(arguments):
    def widen(value):
        if isinstance(value, torch.Tensor) and value.dtype in WIDER:
            return value.detach().to(WIDER[value.dtype]).requires_grad_(value.requires_grad)
        return WIDER.get(value, value) if isinstance(value, torch.dtype) else value

    return tree_map(widen, arguments)


def disturbed(arguments, generator, reach=1):
    """Each number moves by up to about `reach` units of its last place."""

    def disturb(tensor):
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        steps = torch.randint(-reach, reach + 1, tensor.shape, dtype=torch.float64, generator=generator)
        moved = tensor.detach() * (1 + steps * torch.finfo(tensor.dtype).eps)
        return moved.to(tensor.dtype).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, disturb, arguments)
