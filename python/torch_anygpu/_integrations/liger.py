"""Liger's norms give each core a program for their gradients, and count one core on a device that they do
not know. Their kernels get the grid that they would have had."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch

from torch_anygpu._patching import Function, extend

_PROGRAMS_PER_CORE = 2


def _run_on_all_cores(
    kernel: Any, sums: Mapping[str, str], *arguments: Any, grid: Any, **options: Any
) -> Any:
    run = functools.partial(type(kernel).run, kernel)
    options |= zip(kernel.arg_names, arguments, strict=False)
    x, rows = options["X_ptr"], options["n_rows"]
    if grid != (1,) or rows < 2 or not getattr(x, "is_anygpu", False):
        return run(grid=grid, **options)
    cores = torch.get_device_module("anygpu").get_device_properties(x.device).multi_processor_count
    rows_per_program = math.ceil(rows / (cores * _PROGRAMS_PER_CORE))
    programs = math.ceil(rows / rows_per_program)
    if "rows_per_program" in options:
        options["rows_per_program"] = rows_per_program
    totals = {name: options[name] for name in sums if options[name] is not None}
    for name, total in totals.items():
        options[name] = total.new_empty(programs, total.shape[1])
        options[sums[name]] = options[name].stride(0)
    compiled = run(grid=(programs,), **options)
    for name, total in totals.items():
        torch.sum(options[name], 0, keepdim=True, out=total)
    return compiled


def _spread(share: str, **sums: str) -> Function:
    """`share` is the parameter by which a kernel learns its rows. `sums` are those that take a row for each
    program, with their strides."""

    def change(kernel: Any) -> None:
        if missing := {"X_ptr", "n_rows", share, *sums, *sums.values()} - set(kernel.arg_names):
            raise TypeError(f"it has no parameter {min(missing)}")
        kernel.run = functools.partial(_run_on_all_cores, kernel, sums)

    return change


extend("liger_kernel.ops.rms_norm", "_rms_norm_backward_kernel")(
    _spread("rows_per_program", dW_ptr="dW_row_stride")
)
extend("liger_kernel.ops.rms_norm", "_block_rms_norm_backward_kernel")(
    _spread("BLOCK_ROW", dW_ptr="dW_row_stride")
)
extend("liger_kernel.ops.fused_add_rms_norm", "_fused_add_rms_norm_backward_kernel")(
    _spread("rows_per_program", dW_ptr="dW_row_stride")
)
extend("liger_kernel.ops.layer_norm", "_layer_norm_backward_kernel")(
    _spread("rows_per_program", DW_ptr="stride_dw", DB_ptr="stride_db")
)
