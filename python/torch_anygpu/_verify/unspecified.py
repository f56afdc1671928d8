"""What PyTorch leaves to each device, so that a difference there is no fault."""

import torch
from torch import Tensor

from .call import Call
from .reference import is_one_of, on_cpu

# They compute nothing, or leave memory as they find it.
NOTHING_TO_COMPARE = (
    "empty* new_empty* resize* set_ record_stream is_pinned *pin_memory is_set_to _has_* _fused_sdp_choice "
    "_efficientzerotensor _use_cudnn_* _assert* sym_*"
)
# Factors are unique only up to signs, phases or pivots, and workspaces have the device's own format.
NOT_COMPARABLE = (
    "*linalg_eig* *linalg_svd* linalg_qr geqrf linalg_lu* linalg_ldl* linalg_lstsq* _ctc_loss_backward* "
    "_embedding_bag_*backward log_sigmoid_backward"
)
# Their other outputs are such workspaces.
_FIRST_OUTPUT_ONLY = (
    "log_sigmoid_forward _embedding_bag* _ctc_loss nll_loss*_forward _linalg_det _linalg_solve_ex"
)
_PICKING = "topk sort argsort kthvalue median nanmedian mode cummax cummin"
_POOLING = "*max_pool[123]d*"


def is_defined(call: Call, result: str) -> bool:
    if is_one_of(call, "*unique*") and result != "output 0":
        return bool(call.get("return_inverse" if result == "output 1" else "return_counts"))
    if is_one_of(call, "_linalg_slogdet"):
        return result in ("output 0", "output 1")
    in_evaluation = is_one_of(call, "*batch_norm *batch_norm_legit*") and not call.get("training")
    if in_evaluation or is_one_of(call, _FIRST_OUTPUT_ONLY):
        return result == "output 0"
    return True


def in_order(call: Call, results: dict[str, Tensor]) -> dict[str, Tensor]:
    """`topk` need not sort."""
    if call.name != "topk" or call.get("sorted") or results["output 0"].dim() == 0:
        return results
    values, order = results["output 0"].sort(call.get("dim"))
    return {"output 0": values, "output 1": results["output 1"].gather(call.get("dim"), order)}


def free_places(call: Call, actual: Tensor, expected: Tensor) -> Tensor | None:
    """Where a result may differ: among equal elements or repeated writes, or after a failure."""
    if is_one_of(call, "linalg_cholesky_ex linalg_inv_ex _linalg_solve_ex") and actual.dtype != torch.int32:
        failed: Tensor = on_cpu(call.mirrored())["output 3" if "solve" in call.name else "output 1"] != 0
        return failed.view(failed.shape + (1,) * (actual.dim() - failed.dim())) if failed.any() else None
    if is_one_of(call, "scatter scatter_ *index_put* index_copy* put put_"):
        writes = _writes(call)
        return writes > 1 if writes.shape == actual.shape else None
    if (
        call.name == "frexp" and actual.dtype == torch.int32
    ):  # Microsoft's C library gives infinity another exponent
        return torch.as_tensor(~call.get("self").isfinite())
    if is_one_of(call, f"{_PICKING} {_POOLING}") and not call.get("stable") and actual.dtype == torch.int64:
        return _picks_equal(call, actual, expected)
    return None


def _picks_equal(call: Call, actual: Tensor, expected: Tensor) -> Tensor | None:
    source, dim, shape = call.get("self"), call.get("dim", -1), actual.shape
    if is_one_of(call, _POOLING):
        axes = int(call.name.partition("pool")[2][0])
        source, actual, expected, dim = (
            source.flatten(-axes),
            actual.flatten(-axes),
            expected.flatten(-axes),
            -1,
        )
    elif actual.dim() < source.dim():
        actual, expected = actual.unsqueeze(dim), expected.unsqueeze(dim)
    if source.dim() == 0 or not ((actual >= 0) & (actual < source.size(dim))).all():
        return None
    if is_one_of(call, "topk *sort") and (actual.sort(dim).values.diff(dim=dim) == 0).any():
        return None
    got, wanted = source.gather(dim, actual), source.gather(dim, expected)
    equal: Tensor = (got == wanted) | (got.isnan() & wanted.isnan())
    return equal.reshape(shape)


def _writes(call: Call) -> Tensor:
    counts, index, one = torch.zeros(call.get("self").shape, device="cpu"), call.get("index"), torch.ones(())
    if call.get("accumulate") or call.get("reduce"):
        return counts
    if "index_put" in call.name:
        return torch.as_tensor(torch.ops.aten.index_put(counts, call.get("indices"), one, True))
    if call.name.startswith("index_copy"):
        return counts.index_add(call.get("dim"), index, one.expand(call.get("source").shape))
    if call.name.startswith("put"):
        return counts.put(index, one.expand(index.shape), True)
    return counts.scatter_add(call.get("dim"), index, one.expand(index.shape))
