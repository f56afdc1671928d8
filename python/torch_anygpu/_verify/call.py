"""One call of an operator, and host copies of its tensors with the same strides, offsets and aliasing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import compute_required_storage_length
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

# A storage this small is copied whole, so that a script repeats even a read of the wrong place.
_SMALL_BYTES = 1 << 16


def extent(x: Tensor) -> int:
    """How many elements lie from its first to its last."""
    return compute_required_storage_length(x.shape, x.stride(), 0)


def on_host(tree: Any) -> Any:
    """Only dense bytes are copied, since the device's strided copies are under test too."""
    storages: dict[int, Tensor] = {}

    def mirror(x: Tensor) -> Tensor:
        source = x.untyped_storage()
        size = source.nbytes()
        if source._cdata not in storages:
            storages[source._cdata] = torch.zeros(size, dtype=torch.uint8, device="cpu")
        host, first = storages[source._cdata], int(x.storage_offset()) * x.element_size()
        span = slice(None) if size <= _SMALL_BYTES else slice(first, first + extent(x) * x.element_size())
        host[span].copy_(torch.empty(0, dtype=torch.uint8, device=x.device).set_(source)[span])
        twin = torch.empty(0, dtype=x.dtype, device="cpu")
        twin.set_(host.untyped_storage(), x.storage_offset(), x.shape, x.stride())
        torch._C._set_conj(twin, x.is_conj())
        torch._C._set_neg(twin, x.is_neg())
        return twin

    return tree_map_only(Tensor, mirror, tree)


@dataclass(frozen=True)
class Call:
    operator: OpOverload[..., Any]
    given: dict[str, Any]  # by the names in the operator's schema

    @property
    def name(self) -> str:
        return self.operator._schema.name.removeprefix("aten::")

    @property
    def is_pointwise(self) -> bool:
        return torch.Tag.pointwise in self.operator.tags or self.name in ("_to_copy", "copy_")

    def get(self, name: str, otherwise: Any = None) -> Any:
        defaults = {a.name: a.default_value for a in self.operator._schema.arguments if a.has_default_value()}
        value = (defaults | self.given).get(name)
        return otherwise if value is None else value

    def tensors(self) -> list[Tensor]:
        return [x for x in tree_leaves(self.given) if isinstance(x, Tensor)]

    def mirrored(self) -> "Call":
        return Call(self.operator, on_host(self.given))

    def changed(self, change: Callable[[Any], Any]) -> "Call":
        return Call(self.operator, tree_map(change, self.given))

    def results(self, returned: Any) -> dict[str, Tensor]:
        """What the call returned and what it updated, by name."""
        found: dict[str, Tensor] = {}
        for i, x in enumerate(tree_leaves(returned)):
            if isinstance(x, Tensor | int | float | complex):
                found[f"output {i}"] = torch.as_tensor(x, device=None if isinstance(x, Tensor) else "cpu")
        for argument in self.operator._schema.arguments:
            # Batch norm does not declare that it updates its statistics.
            if argument.is_write or argument.name.startswith("running_"):
                for i, x in enumerate(tree_leaves(self.given.get(argument.name))):
                    if isinstance(x, Tensor) and not any(x is known for known in found.values()):
                        found[f"{argument.name} {i}"] = x
                    # A kernel that ignores strides writes into the gaps.
                    if isinstance(x, Tensor) and extent(x) > x.numel():
                        found[f"the memory under {argument.name} {i}"] = x.as_strided([extent(x)], [1])
        return found
