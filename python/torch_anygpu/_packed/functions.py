"""Products and look-ups with a packed weight. The weight itself gets no gradient."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_anygpu._packed import operators, strips  # noqa: F401
from torch_anygpu._packed.weight import Weight


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None, *, sums_rows: bool = False) -> Tensor:
    """`x @ weight.T + bias`, or `x @ weight + bias` with `sums_rows`."""
    return _product(x, weight, bias, None, sums_rows)


def experts(x: Tensor, weight: Weight, ends: Tensor) -> Tensor:
    """Each expert takes the rows of `x` up to its element of the int32 `ends`. Later rows give zeros."""
    return _product(x, weight, None, ends, False)


def embedding(indices: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
    if _is_transformed():
        return torch.nn.functional.embedding(indices, unpacked(weight, dtype))
    if weight.has_kernel():
        return _unpack(weight, dtype, indices)
    return weight.decoded(indices.reshape(-1), dtype).reshape(*indices.shape, weight.sizes[-1])


def unpacked(weight: Weight, dtype: torch.dtype) -> Tensor:
    if weight.has_kernel():
        return _unpack(weight, dtype, None)
    return weight.decoded(slice(None), dtype).reshape(weight.sizes)


def _unpack(weight: Weight, dtype: torch.dtype, rows: Tensor | None) -> Tensor:
    parts = _constant_parts(weight)
    result: Tensor = torch.ops.anygpu.unpack(weight.format, parts, weight.sizes, weight.group, dtype, rows)
    return result


def _constant_parts(weight: Weight) -> list[Tensor | None]:
    """Loaders let every float parameter require a gradient, scales too."""
    return [part.detach() if part is not None and part.requires_grad else part for part in weight.parts]


def _is_transformed() -> bool:
    """The kernels have no rule for `torch.func`, and would drop a tangent in silence."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _product(x: Tensor, weight: Weight, bias: Tensor | None, ends: Tensor | None, sums_rows: bool) -> Tensor:
    if not x.is_floating_point():
        raise RuntimeError(f"a packed weight multiplies floats, not {x.dtype}")
    device = x.device.type
    if device != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device):
        x = x.to(torch.get_autocast_dtype(device))
    if bias is not None and bias.dtype != x.dtype:
        bias = bias.to(x.dtype)
    result: Tensor
    if not weight.has_kernel():
        result = strips.product(x, weight, ends, sums_rows)
    elif x.dtype == torch.float64 or _is_transformed():
        result = strips.product(x, weight._replace(decode=_decode_natively), ends, sums_rows)
    else:
        if torch.is_grad_enabled():
            operator, parts = torch.ops.anygpu.differentiable_packed_linear, _constant_parts(weight)
        else:
            operator, parts = torch.ops.anygpu.packed_linear, weight.parts
        result = operator(x, weight.format, parts, weight.sizes, weight.group, bias, ends, sums_rows)
        return result
    return result if bias is None else result + bias


def _decode_natively(weight: Weight, rows: slice | Tensor) -> Tensor:
    if isinstance(rows, slice):
        rows = torch.arange(rows.start, rows.stop, device=weight.part(0).device)
    return _unpack(weight, torch.float32, rows)
