"""Process groups that serve anygpu over gloo. Their operators are in `src/torch/distributed.cpp`."""

import atexit
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torch_anygpu._device_module.devices import is_uncounted
from torch_anygpu._patching import around, extend


def install() -> None:
    extend("torch.distributed", "Backend.backend_capability")(lambda served: served["gloo"].append("anygpu"))
    extend("torch.distributed", "Backend.default_device_backend_map")(lambda by: by.update(anygpu="gloo"))
    around("torch.distributed.distributed_c10d", "BackendConfig.__init__")(_keep_cpu_in_group)
    around("torch.distributed", "ProcessGroup.barrier")(_barrier_on_the_host)
    around("torch.distributed", "init_process_group", "device_id")(_start_on_any_gpu)


def _keep_cpu_in_group(original: Callable[..., None], config: Any, *arguments: Any, **named: Any) -> None:
    """A group may serve the accelerator alone, but staging and scripts on CPU tensors need the CPU too."""
    original(config, *arguments, **named)
    if config.device_backend_map.get("anygpu") == dist.Backend.GLOO:
        config.device_backend_map = {"cpu": dist.Backend.GLOO} | config.device_backend_map
        _abandon_communication_at_exit()


def _start_on_any_gpu(original: Callable[..., None], *arguments: Any, **named: Any) -> None:
    """It would refuse the integrated GPU that `device_count` leaves out. gloo need not be bound to a GPU."""
    if is_uncounted(named.get("device_id")):
        del named["device_id"]
    original(*arguments, **named)


@functools.cache
def _abandon_communication_at_exit() -> None:
    """Exit handlers run in reverse order, so this one runs before the one that closes the device."""
    atexit.register(torch.ops.anygpu.abandon_communication)


def _barrier_on_the_host(original: Callable[..., Any], group: Any, *arguments: Any, **named: Any) -> Any:
    """It would open a GPU for a script on the CPU, and the GPU of its rank's number where ranks share one."""
    for options in (*arguments, *named.values()):
        if isinstance(options, dist.BarrierOptions) and options.device.type == "anygpu":
            options.device, options.device_ids = torch.device("cpu"), []
    return original(group, *arguments, **named)
