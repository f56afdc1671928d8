"""`F.scaled_mm` of float8 matrices with float32 scales for tensors, rows or blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_registrations: list[object] = []  # a kernel lasts as long as its library
_BLOCK = 128
_COMPOSITE = torch.DispatchKey.CompositeExplicitAutogradNonFunctional


def install() -> None:
    # PyTorch's form without `out` checks the arguments, and then calls this one.
    operator = torch.ops.aten._scaled_mm_v2.out
    on_the_cpu = torch._C._dispatch_get_computed_kernel_for_dispatch_key(
        operator.name(), torch.DispatchKey.PrivateUse1
    )

    def kernel(keys: torch.DispatchKeySet, *arguments: Any, out: Tensor) -> Any:
        result = _product(*arguments)
        if result is None or (out.dtype, out.shape) != (arguments[9] or arguments[0].dtype, result.shape):
            return on_the_cpu.call_boxed(keys, *arguments, out=out)
        return out.copy_(result)

    library: Any = torch._C._dispatch_library("IMPL", "aten", "")
    library.impl("_scaled_mm_v2.out", "PrivateUse1", kernel, True)
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm_v2", _COMPOSITE):
        library.impl("_scaled_mm_v2", "PrivateUse1", _without_out)
    _registrations.append(library)


def _without_out(*arguments: Any) -> Any:
    """Older releases of PyTorch leave this form to each device."""
    operator = torch.ops.aten._scaled_mm_v2
    described = operator.default(*tree_map_only(Tensor, lambda x: x.to("meta"), arguments))
    return operator.out(*arguments, out=torch.empty_like(described, device=arguments[0].device))


def _blocks(
    matrix: Tensor, scales: Sequence[Tensor], recipes: Sequence[int], is_right: bool
) -> tuple[Tensor, tuple[int, int]] | None:
    """The scales of a (rows, depth) matrix as a grid, and the sizes of a block. The layouts are CUDA's."""
    is_float8 = matrix.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    if not is_float8 or matrix.numel() == 0 or len(scales) != 1 or len(recipes) != 1:
        return None
    (rows, depth), grid, kinds = matrix.shape, scales[0], torch.nn.functional.ScalingType
    recipe, across = kinds(recipes[0]), -(-depth // _BLOCK)
    if grid.dtype != torch.float32 or grid.device != matrix.device:
        return None
    if recipe == kinds.TensorWise and grid.numel() == 1:
        return grid.reshape(1, 1), (rows, depth)
    if (
        recipe == kinds.RowWise
        and grid.shape == ((1, rows) if is_right else (rows, 1))
        and grid.stride(1) == 1
    ):
        return grid.reshape(rows, 1), (1, depth)
    if recipe == kinds.BlockWise1x128 and grid.shape == (rows, across):
        return grid, (1, _BLOCK)
    if recipe == kinds.BlockWise128x128 and grid.shape == (-(-across // 4) * 4, -(-rows // _BLOCK)):
        return grid[:across].T, (_BLOCK, _BLOCK)
    return None


def _product(
    left: Tensor,
    right: Tensor,
    left_scales: Sequence[Tensor],
    left_recipes: Sequence[int],
    left_swizzles: Sequence[int],
    right_scales: Sequence[Tensor],
    right_recipes: Sequence[int],
    right_swizzles: Sequence[int],
    bias: Tensor | None,
    dtype: torch.dtype | None,
    contracted: Sequence[int] = (),
    is_fast: bool = False,
) -> Tensor | None:
    """In float32. None for what has no kernel."""
    if left.dim() != 2 or right.dim() != 2 or any([*left_swizzles, *right_swizzles]):
        return None
    if list(contracted) not in ([], [1, 0], [-1, -2]):
        return None
    ours = _blocks(left, left_scales, left_recipes, False)
    theirs = _blocks(right.T, right_scales, right_recipes, True)
    if ours is None or theirs is None:
        return None
    x = torch.ops.anygpu.unpack("BYTES", [left, ours[0]], left.shape, ours[1], torch.float32)
    result: Tensor = torch.ops.anygpu.packed_linear(
        x, "BYTES", [right.T, theirs[0]], right.T.shape, theirs[1], None if bias is None else bias.flatten()
    )
    return result
