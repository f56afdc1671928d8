"""Refuses checkpoints whose int4 weights ROCm or MPS packed.

`_convert_weight_to_int4pack` gives the same shape and dtype there as on CUDA and anygpu, but another order of
the codes. So the product cannot tell, and a checkpoint has to be judged while it is loaded.
"""

import math
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_anygpu._patching import Function, around

_LANES_AND_WORDS = ((32, 1), (32, 2), (32, 4))
_SAMPLED_ROWS = 32
_FEWEST_GROUPS = 64  # that rule out chance


class _Load:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.storages_from_mps: list[torch.UntypedStorage] = []


_load: ContextVar[_Load | None] = ContextVar("load", default=None)


def install() -> None:
    around("torch.serialization", "_load")(_load_and_check)
    around("torch.serialization", "_legacy_load")(_load_and_check)
    around("torch.serialization", "_get_restore_location")(_note_locations)
    around("torch._utils", "_rebuild_tensor")(_note_tensor)


def _load_and_check(original: Function, *arguments: Any, **options: Any) -> Any:
    token = _load.set(load := _Load())
    try:
        result = original(*arguments, **options)
    finally:
        _load.reset(token)
    _check(load.tensors, load.storages_from_mps)
    return result


def _note_locations(original: Function, *arguments: Any, **options: Any) -> Function:
    restore, load = original(*arguments, **options), _load.get()

    def restore_and_note(storage: Any, location: str) -> Any:
        restored = restore(storage, location)
        if load and location.startswith("mps"):
            load.storages_from_mps.append(restored)
        return restored

    return restore_and_note


def _note_tensor(original: Function, *arguments: Any, **options: Any) -> Any:
    tensor = original(*arguments, **options)
    if load := _load.get():
        load.tensors.append(tensor)
    return tensor


def check_named(tensors: Mapping[str, Tensor]) -> None:
    _check([tensors[name] for name in sorted(tensors)], [])


def _check(tensors: list[Tensor], storages_from_mps: list[torch.UntypedStorage]) -> None:
    """A packed weight is known by its shape, and by scales that fit it and are stored near it."""
    loaded = [x for x in tensors if type(x) is Tensor and x.device.type in ("cpu", "anygpu") and x.numel()]
    from_mps = set(map(id, storages_from_mps))
    for place, tiles in enumerate(loaded):
        if tiles.dtype != torch.int32 or tiles.dim() < 4 or tiles.shape[-2:] not in _LANES_AND_WORDS:
            continue
        for pairs in loaded[max(0, place - 3) : place + 4]:
            if group := _group_size(tiles, pairs):
                is_from_mps = id(tiles.untyped_storage()) in from_mps
                packer = "MPS" if is_from_mps else _packer_by_codes(tiles, pairs, group)
                if packer and torch.get_device_module("anygpu").is_available():
                    refuse(packer)


def _group_size(tiles: Tensor, pairs: Tensor) -> int | None:
    """If `pairs` can be the scales and zeros of `tiles`. Both may have an axis of experts in front."""
    *experts, row_tiles, spans, lanes, words = tiles.shape
    for group in (32, 64, 128, 256):
        if pairs.is_floating_point() and pairs.shape == (
            *experts,
            spans * lanes * words / group,
            8 * row_tiles,
            2,
        ):
            return group
    return None


def _packer_by_codes(tiles: Tensor, pairs: Tensor, group: int) -> str | None:
    """ROCm's files say "cuda" and safetensors name no device, but codes make sense in only one order."""
    rows = min(_SAMPLED_ROWS, tiles.shape[-4] // 2 * 16)
    words = tiles.flatten(0, -4)[: rows // 8].cpu().contiguous()
    if words.numel() * 8 < _FEWEST_GROUPS * group:
        return None
    scale, zero = pairs.detach().flatten(0, -3)[: pairs.shape[-3], :rows].cpu().double().permute(2, 1, 0)
    # Each order is brought to [row, word], where four words hold 32 columns.
    _, spans, _, inner = words.shape
    ours = words.view(-1, spans, 8, 4, inner).permute(0, 2, 1, 4, 3)
    others = {"MPS": words, "ROCm": words.view(-1, spans, 4, 16, inner).permute(0, 3, 1, 4, 2)}
    our_share, our_correlation = _signs_of_order(ours, (zero / scale).flatten())
    for packer, order in others.items():
        share, correlation = _signs_of_order(order, (zero / scale).flatten())
        if (share > 0.99 and our_share < 0.9) or (correlation > 0.8 and our_correlation < 0.3):
            return packer
    return None


def _signs_of_order(words: Tensor, offsets: Tensor) -> tuple[float, float]:
    """Two numbers that are near 1 if the words are in the right order, and lower if groups are mixed up.

    Min-max quantization gives each group the codes 0 and 15: the first is the share of groups that have both.
    Weights are centred on zero: the second is the correlation of a group's mean code with the code of zero.
    """
    codes = (words.reshape(len(offsets), -1, 1) >> torch.arange(0, 32, 4, device="cpu") & 15).flatten(1)
    least, greatest = codes.aminmax(dim=1)
    varied = least < greatest  # padding is constant
    if varied.sum() < _FEWEST_GROUPS:
        return math.nan, math.nan
    share = (greatest - least == 15)[varied].double().mean()
    correlation = torch.stack([codes.double().mean(1), -offsets])[:, varied].corrcoef()[0, 1]
    return float(share), float(correlation)


def refuse(packer: str, advice: str = "") -> NoReturn:
    raise RuntimeError(
        f"This checkpoint holds int4 weights that {packer} packed. anygpu reads CUDA's layout, so they would "
        f"give wrong answers. Quantize the original weights again, on anygpu or CUDA.{advice}"
    )
