"""Layers for GPTQ and AWQ. Their parameters are the checkpoint's tensors, unchanged."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_anygpu import _packed
from torch_anygpu._integrations.checkpoints.loading import placeholder, words_for

# The first GPTQ format stores each zero point less one.
AWQ, GPTQ_V1, GPTQ_V2 = "AWQ", "GPTQ_V1_", "GPTQ"
PARTS = "qweight", "scales", "qzeros", "g_idx"


def _fields(words: Tensor, places: Tensor, bits: int) -> Tensor:
    """Some rows of a matrix of which each column is a stream of bits."""
    first, shift = places * bits // 32, (places * bits % 32)[:, None]
    stream = words[first].long() & 0xFFFFFFFF
    if 32 % bits:
        stream |= words[(first + 1).clamp(max=len(words) - 1)].long() << 32
    return (stream >> shift).int() & (1 << bits) - 1


class Layout(NamedTuple):
    kind: str
    bits: int
    group: int
    scale_dtype: torch.dtype
    has_g_idx: bool

    def parameters(self, rows: int, depth: int, *experts: int, layers: int = 1) -> dict[str, nn.Parameter]:
        """Outputs come last, so that the experts' follow each other. An expert may join two `layers`."""
        groups, across = math.ceil(depth / self.group), words_for(rows, self.bits)
        inputs, outputs = (depth, across) if self.kind == AWQ else (words_for(depth, self.bits), rows)
        parts = {
            "qweight": ((inputs, *experts, outputs), torch.int32),
            "scales": ((groups, *experts, rows), self.scale_dtype),
            "qzeros": ((groups, *experts, across), torch.int32),
        }
        if self.has_g_idx:
            parts["g_idx"] = (*experts, layers * depth), torch.int32
        return {name: placeholder(shape, dtype) for name, (shape, dtype) in parts.items()}

    def weight(self, parts: list[Tensor], g_idx: Tensor | None, sizes: tuple[int, ...]) -> _packed.Weight:
        has_one_order = g_idx is None or g_idx.dim() == 1
        format = f"{self.kind}{self.bits}" if has_one_order else "act-order for each expert"
        groups = None if g_idx is None else g_idx.int()
        return _packed.Weight(format, [*parts, groups], sizes, (1, self.group), self.decode)

    def decode(self, weight: _packed.Weight, rows: _packed.Rows) -> Tensor:
        words, scales, zeros, depth = weight.part(0), weight.part(1), weight.part(2), weight.sizes[-1]
        numbers = torch.arange(scales.shape[1], device=words.device)[rows]
        inputs = torch.arange(depth, device=words.device)
        if self.kind == AWQ:  # the even rows of a word come first
            places = numbers // 8 * 8 + numbers % 8 // 2 + numbers % 2 * 4
            codes, zeros = _fields(words.T, places, self.bits), _fields(zeros.T, places, self.bits)
        else:
            codes, zeros = _fields(words[:, rows], inputs, self.bits).T, self._zero_points(zeros, numbers)
        orders = (inputs // self.group if weight.parts[3] is None else weight.part(3)).view(-1, depth)
        groups = orders[numbers // (scales.shape[1] // len(orders))].long()
        return scales.T[rows].float().gather(1, groups) * (codes - zeros.gather(1, groups))

    def _zero_points(self, words: Tensor, numbers: Tensor) -> Tensor:
        """As in GPTQModel, the ones are added with carries, unless fields may cross words."""
        largest = (1 << self.bits) - 1
        if self.kind == GPTQ_V2:
            return _fields(words.T, numbers, self.bits)
        if 32 % self.bits:
            return _fields(words.T, numbers, self.bits) + 1 & largest
        return _fields(words.T + 0xFFFFFFFF // largest, numbers, self.bits)

    def is_reordered(self, g_idx: Tensor, depth: int) -> bool:
        """Only act-order needs each input's group, which the kernel reads more slowly and does not check."""
        orders, count = g_idx.cpu().view(-1, depth), math.ceil(depth / self.group)
        if ((orders < 0) | (orders >= count)).any():
            raise ValueError(f"The g_idx of a GPTQ layer must name its {count} groups.")
        return bool((orders != torch.arange(depth, device="cpu") // self.group).any())


class GptqLayer(_packed.PackedLayer):
    """Its weights are known by the start of their parameters' names."""

    layouts: dict[str, Layout]
    sizes: dict[str, tuple[int, ...]]
    reordered: dict[str, bool]

    def _hold(self, layouts: dict[str, Layout], sizes: dict[str, tuple[int, ...]]) -> None:
        self.layouts, self.sizes = layouts, sizes
        self.reordered = {start: layout.has_g_idx for start, layout in layouts.items()}
        for start, (*experts, rows, depth) in sizes.items():
            parameters = layouts[start].parameters(
                rows, depth, *experts, layers=1 + (start == "gate_up_proj_")
            )
            for part, parameter in parameters.items():
                self.register_parameter(start + part, parameter)
        self.register_load_state_dict_post_hook(_after_loading)  # type: ignore[no-untyped-call]

    def _weight(self, start: str) -> _packed.Weight:
        parts = [getattr(self, start + part).flatten(1) for part in PARTS[:3]]
        g_idx = getattr(self, f"{start}g_idx") if self.reordered[start] else None
        return self.layouts[start].weight(parts, g_idx, self.sizes[start])

    def note_orders(self, parameter_named: Callable[[str], Tensor]) -> None:
        for start, layout in self.layouts.items():
            if layout.has_g_idx:
                g_idx = parameter_named(f"{start}g_idx")
                self.reordered[start] = g_idx.is_meta or layout.is_reordered(g_idx, self.sizes[start][-1])


def _after_loading(layer: GptqLayer, _: object) -> None:
    layer.note_orders(layer.get_parameter)


class GptqLinear(GptqLayer, _packed.PackedLinear):
    qweight: Tensor

    def __init__(self, layout: Layout, sizes: tuple[int, ...], plain: Any, is_read: bool) -> None:
        super().__init__(sizes[1], sizes[0], plain.bias)
        self._hold({"": layout}, {"": sizes})
        self.is_read, self.weight_dtype = is_read, plain.weight.dtype

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Floats if the model's own code reads it. Others, such as PEFT, only ask it for its device."""
        return _packed.unpacked(self.packed(), self.weight_dtype) if self.is_read else self.qweight

    def packed(self) -> _packed.Weight:
        return self._weight("")


class GptqExperts(GptqLayer, _packed.PackedExperts):
    has_own_names = True

    def __init__(self, layouts: dict[str, Layout], plain: Any) -> None:
        super().__init__(plain)
        sizes = {f"{name}_": tuple(one.shape) for name, one in plain.named_parameters()}
        self._hold({f"{name}_": layout for name, layout in layouts.items()}, sizes)

    def packed(self, projection: str) -> _packed.Weight:
        return self._weight(f"{projection}_")


class ScaledActivation(nn.Module):
    """AWQ scales the inputs of a layer. After an activation, no earlier weight can undo that."""

    def __init__(self, activation: nn.Module, like: Tensor) -> None:
        super().__init__()
        self.act, self.scales = activation, placeholder(like.shape, like.dtype)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.act(x) / self.scales
        return result.to(x.dtype)
