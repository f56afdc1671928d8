"""Layers whose weights stay as a quantized checkpoint stores them. Only the integrations import this."""

from torch_anygpu._packed.functions import embedding, experts, linear, unpacked
from torch_anygpu._packed.layers import PackedExperts, PackedLinear
from torch_anygpu._packed.weight import Rows, Weight

__all__ = ["PackedExperts", "PackedLinear", "Rows", "Weight", "embedding", "experts", "linear", "unpacked"]
