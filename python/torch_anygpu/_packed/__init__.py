"""Layers whose weights stay as a quantized checkpoint stores them. Only the integrations import this."""

from torch_anygpu._packed.functions import embedding, experts, linear, unpacked
from torch_anygpu._packed.layers import HOW_TO_EXPAND, PackedExperts, PackedLayer, PackedLinear, layers_of
from torch_anygpu._packed.weight import Rows, Weight

__all__ = [
    "HOW_TO_EXPAND",
    "PackedExperts",
    "PackedLayer",
    "PackedLinear",
    "Rows",
    "Weight",
    "embedding",
    "experts",
    "layers_of",
    "linear",
    "unpacked",
]
