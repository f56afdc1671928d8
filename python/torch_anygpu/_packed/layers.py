"""The bases of layers that stand in a model where its library has none for the device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_anygpu._packed.functions import experts, linear, unpacked
from torch_anygpu._packed.weight import Weight

HOW_TO_EXPAND = "Load the model with dequantize=True in its quantization config, unless it is GPTQ or AWQ."


class PackedLayer(nn.Module):
    def parts(self) -> dict[str, Tensor]:
        """The parameters that hold its weights, by name."""
        return {name: one for name, one in self.named_parameters(recurse=False) if not name.endswith("bias")}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cast of the model would widen float8 codes, and round or flush their scales."""
        parts = {id(part) for part in self.parts().values()}

        def keeping_dtype(x: Tensor) -> Tensor:
            result = fn(x)
            return x.to(result.device) if id(x) in parts and result.dtype != x.dtype else result

        return super()._apply(keeping_dtype, recurse)  # type: ignore[no-untyped-call]


class PackedLinear(PackedLayer, nn.Linear):
    """It is an `nn.Linear`, so that PEFT finds and wraps it."""

    def __init__(self, in_features: int, out_features: int, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        self.register_parameter("bias", bias)

    def packed(self) -> Weight:
        raise NotImplementedError

    def unpacked(self) -> Tensor:
        return unpacked(self.packed(), torch.float32)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.packed(), self.bias)


class PackedExperts(PackedLayer):
    """Experts with a "gate_up_proj" and a "down_proj", called as transformers calls its own."""

    has_own_names = False  # for its parameters, which mean nothing in a checkpoint

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.num_experts = len(plain.down_proj)
        self.apply_gate = partial(type(plain)._apply_gate, plain)  # pickle cannot find the bound method

    def packed(self, projection: str) -> Weight:
        raise NotImplementedError

    def _project(self, projection: str, x: Tensor, owners: Tensor, ends: Tensor) -> Tensor:
        result, bias = experts(x, self.packed(projection), ends), getattr(self, f"{projection}_bias", None)
        return result if bias is None else result + bias[owners].to(result.dtype)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tokens, choices = top_k_index.shape
        owners, order = top_k_index.reshape(-1).sort(stable=True)
        everyone = torch.arange(self.num_experts, device=owners.device)
        ends = torch.searchsorted(owners, everyone, right=True, out_int32=True)
        gate_up = self._project("gate_up_proj", hidden_states[order // choices], owners, ends)
        results = self._project("down_proj", self.apply_gate(gate_up), owners, ends)
        by_token = torch.empty_like(results).index_copy(0, order, results).unflatten(0, (tokens, choices))
        total: Tensor = (by_token * top_k_weights.unsqueeze(-1)).sum(1)
        return total.to(hidden_states.dtype)


def layers_of(model: nn.Module) -> dict[str, PackedLayer]:
    return {name: one for name, one in model.named_modules() if isinstance(one, PackedLayer)}
