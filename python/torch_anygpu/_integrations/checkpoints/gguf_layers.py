"""Layers of transformers' models that hold GGUF's blocks, with a row of bytes for each row of the weight."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_anygpu import _packed
from torch_anygpu._integrations.checkpoints.loading import (
    are_plain_experts,
    is_only_called,
    linear_sizes,
    placeholder,
)


class Blocks(NamedTuple):
    kind: str  # such as "Q4_K"
    elements: int
    bytes: int

    def empty(self, *sizes: int) -> nn.Parameter:
        shape = (*sizes[:-1], sizes[-1] // self.elements * self.bytes)
        return placeholder(shape, torch.uint8)


def _weight(kind: str, blocks: Tensor, depth: int) -> _packed.Weight:
    return _packed.Weight("GGUF_" + kind, [blocks], (*blocks.shape[:-1], depth), (), _decode)


def _decode(weight: _packed.Weight, rows: _packed.Rows) -> Tensor:
    from transformers.integrations.gguf import dequant

    kind, blocks = weight.format.removeprefix("GGUF_"), weight.part(0).flatten(0, -2)
    blocks = blocks[rows] if isinstance(rows, slice) else blocks.index_select(0, rows)
    if len(blocks) == 0:
        return blocks.new_empty((0, weight.sizes[-1]), dtype=torch.float32)
    for number, name in dequant.GGML_NAME.items():
        if name == kind:
            flat: Tensor = dequant.dequantize(blocks, number)
            return flat.reshape(len(blocks), -1)
    import gguf

    floats = gguf.dequantize(blocks.cpu().numpy(), gguf.GGMLQuantizationType[kind])
    return torch.from_numpy(floats).to(blocks.device)


class GgufLinear(_packed.PackedLinear):
    input_permutation: Tensor | None  # transformers sets it where the file has the columns in another order

    def __init__(self, blocks: Blocks, rows: int, depth: int, bias: nn.Parameter | None) -> None:
        super().__init__(depth, rows, bias)
        self.kind, self.weight = blocks.kind, blocks.empty(rows, depth)
        self.register_buffer("input_permutation", None, persistent=False)

    def packed(self) -> _packed.Weight:
        return _weight(self.kind, self.weight, self.in_features)

    def unpacked(self) -> Tensor:
        weight = super().unpacked()
        return weight if self.input_permutation is None else weight[:, self.input_permutation.argsort()]

    def forward(self, input: Tensor) -> Tensor:
        if self.input_permutation is not None:
            input = input.index_select(-1, self.input_permutation.to(input.device))
        return super().forward(input)


class GgufEmbedding(_packed.PackedLayer, nn.Embedding):
    like: Tensor  # it is empty, and follows the model's dtype

    def __init__(self, blocks: Blocks, plain: Any) -> None:
        super().__init__(plain.num_embeddings, plain.embedding_dim, plain.padding_idx, device="meta")
        self.kind, self.weight = blocks.kind, blocks.empty(*plain.weight.shape)
        self.scale: float | None = getattr(plain, "scalar_embed_scale", None)
        self.register_buffer("like", plain.weight.new_empty(0).detach(), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        rows = _packed.embedding(input, _weight(self.kind, self.weight, self.embedding_dim), self.like.dtype)
        return rows if self.scale is None else rows * rows.new_full((), self.scale)


class GgufExperts(_packed.PackedExperts):
    def __init__(self, gate_up: Blocks, down: Blocks, plain: Any) -> None:
        super().__init__(plain)
        self.gate_up_proj = gate_up.empty(*plain.gate_up_proj.shape)
        self.down_proj = down.empty(*plain.down_proj.shape)
        self.kinds = {"gate_up_proj": gate_up.kind, "down_proj": down.kind}
        self.depths = {name: getattr(plain, name).shape[-1] for name in self.kinds}

    def packed(self, projection: str) -> _packed.Weight:
        return _weight(self.kinds[projection], getattr(self, projection), self.depths[projection])


def _layer_for(module: Any, name: str, plan: dict[str, Blocks]) -> nn.Module | None:
    """Only embeddings of known classes are replaced, as with linear layers."""
    kind = type(module).__name__
    if blocks := plan.get(f"{name}.weight"):
        if sizes := linear_sizes(module):
            return GgufLinear(blocks, *sizes, module.bias)
        is_scaled = kind.endswith("ScaledWordEmbedding") and hasattr(module, "scalar_embed_scale")
        if (type(module) is nn.Embedding or is_scaled) and module.max_norm is None:
            return GgufEmbedding(blocks, module)
    elif are_plain_experts(module):
        if (gate_up := plan.get(f"{name}.gate_up_proj")) and (down := plan.get(f"{name}.down_proj")):
            return GgufExperts(gate_up, down, module)
    return None


def replace_layers(model: Any, plan: dict[str, Blocks]) -> dict[str, nn.Module]:
    """Give layers to the parameters in `plan` that can have one, and return them by those names."""
    tied = {to: of for to, of in model.all_tied_weights_keys.items() if of in plan and to not in plan}
    plan = plan | {to: plan[of] for to, of in tied.items()}
    layers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        layer = _layer_for(module, name, plan)
        if layer is not None and is_only_called(model, name):
            layers |= {f"{name}.{own}": layer for own, _ in layer.named_parameters() if own != "bias"}
    # Layers that share a weight are packed together or not at all.
    expanded = {of for to, of in tied.items() if to not in layers or of not in layers}
    layers = {name: layer for name, layer in layers.items() if tied.get(name, name) not in expanded}
    for name, layer in layers.items():
        model.set_submodule(name.rpartition(".")[0], layer)
    return layers
