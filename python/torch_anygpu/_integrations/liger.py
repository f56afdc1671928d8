"""Liger's RMSNorm gives each core a program for its gradients, and counts one core on a device that it does
not know. Its kernels get the grid that they would have had."""

import functools
import math
from typing import Any

import torch

from torch_anygpu._patching import Function, extend

_PROGRAMS_PER_CORE = 2


def _run_on_all_cores(kernel: Any, *arguments: Any, grid: Any, **options: Any) -> Any:
    run = functools.partial(type(kernel).run, kernel)
    options |= zip(kernel.arg_names, arguments, strict=False)
    x, weight_gradient, rows = options["X_ptr"], options["dW_ptr"], options["n_rows"]
    if grid != (1,) or rows < 2 or not getattr(x, "is_anygpu", False):
        return run(grid=grid, **options)
    cores = torch.get_device_module("anygpu").get_device_properties(x.device).multi_processor_count
    rows_per_program = math.ceil(rows / (cores * _PROGRAMS_PER_CORE))
    programs = math.ceil(rows / rows_per_program)
    if "rows_per_program" in options:
        options["rows_per_program"] = rows_per_program
    if weight_gradient is None:
        return run(grid=(programs,), **options)
    parts = weight_gradient.new_empty(programs, weight_gradient.shape[1])
    compiled = run(grid=(programs,), **options | {"dW_ptr": parts, "dW_row_stride": parts.stride(0)})
    torch.sum(parts, 0, keepdim=True, out=weight_gradient)
    return compiled


def _spread(share: str) -> Function:
    """`share` is the parameter by which a kernel learns its rows."""

    def change(kernel: Any) -> None:
        if missing := {"X_ptr", "dW_ptr", "dW_row_stride", "n_rows", share} - set(kernel.arg_names):
            raise TypeError(f"it has no parameter {min(missing)}")
        kernel.run = functools.partial(_run_on_all_cores, kernel)

    return change


extend("liger_kernel.ops.rms_norm", "_rms_norm_backward_kernel")(_spread("rows_per_program"))
extend("liger_kernel.ops.rms_norm", "_block_rms_norm_backward_kernel")(_spread("BLOCK_ROW"))
