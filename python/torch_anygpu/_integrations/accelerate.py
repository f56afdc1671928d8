"""accelerate finds any accelerator, but synchronises ranks only on those that it knows."""

import os
from typing import Any

import torch

from torch_anygpu import _as_cuda
from torch_anygpu._choice import is_preferred
from torch_anygpu._integrations import budgets, is_before
from torch_anygpu._patching import Function, around

anygpu = torch.get_device_module("anygpu")


def _accelerator(original: Function, *arguments: Any, **options: Any) -> Any:
    # Its own answer is torch.accelerator, through which it cannot save and restore the generator.
    return ("anygpu", anygpu) if is_preferred() else (None, None)


if is_before("accelerate", 1, 16):  # it knows only the devices that it lists
    _as_cuda.offer("accelerate")
else:
    around("accelerate.utils.imports", "get_torch_accelerator_backend")(_accelerator)

around("accelerate.utils.modeling", "get_max_memory", "max_memory")(budgets.max_memory)


@around("accelerate.state", "PartialState._prepare_backend", "cpu", "sagemaker_dp", "backend")
def _gloo_between_ranks(
    original: Function, state: Any, cpu: bool = False, sagemaker_dp: bool = False, backend: str | None = None
) -> Any:
    if cpu or sagemaker_dp or int(os.environ.get("LOCAL_RANK", -1)) == -1 or not is_preferred():
        return original(state, cpu, sagemaker_dp, backend)
    from accelerate import DistributedType

    return backend or "gloo", DistributedType.MULTI_GPU


@around("accelerate.state", "PartialState.set_device")
def _device_of_rank(original: Function, state: Any) -> None:
    if state.device is None and state.distributed_type == "MULTI_GPU" and is_preferred():
        state.device = torch.device("anygpu", state.local_process_index % anygpu.device_count())
        anygpu.set_device(state.device)
    original(state)


@around("torch.nn.parallel", "DistributedDataParallel.__init__", "module", "device_ids", "output_device")
def _shared_device(
    original: Function, parallel: Any, module: torch.nn.Module, *arguments: Any, **options: Any
) -> None:
    """accelerate gives each rank the GPU of its number, also where ranks share one."""
    ids = options.get("device_ids")
    index = ids[0] if ids and isinstance(ids[0], int) else -1
    if (
        index > 0
        and index >= anygpu.device_count() > 0
        and all(x.get_device() != index for x in module.parameters())
    ):
        options |= {"device_ids": None, "output_device": None}
    original(parallel, module, *arguments, **options)
