"""`torch.distributed` over gloo, which cannot read device memory, so tensors are staged through the host."""

import functools
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_anygpu._patching import around

# The c10d operators, by what they do with their first argument. Any other tensor is only read.
_UPDATING = ("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_")
_FILLING = (
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_",
    "allgather_coalesced_",
    "allgather_into_tensor_coalesced_",
    "alltoall_",
    "alltoall_base_",
    "gather_",
    "gather_into_tensor_",
    "reduce_scatter_",
    "reduce_scatter_tensor_coalesced_",
    "scatter_",
)
_RECEIVING = ("recv_", "recv_any_source_")

# A c10d operator, to be called with tensors on the host.
Kernel = Callable[..., Any]

_library = torch.library.Library("c10d", "IMPL")


def install() -> None:
    dist.Backend.backend_capability["gloo"].append("anygpu")
    dist.Backend.default_device_backend_map["anygpu"] = "gloo"
    around("torch.distributed.distributed_c10d", "BackendConfig.__init__")(_keep_cpu_in_group)
    around("torch.distributed", "ProcessGroup.barrier")(_barrier_on_the_host)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _UPDATING:
            _wrap_kernel(name, functools.partial(_collective, _download))
        for name in _FILLING:
            _wrap_kernel(name, functools.partial(_collective, _allocate))
        for name in _RECEIVING:
            _wrap_kernel(name, _receive)
        _wrap_kernel("send", _send)


def _keep_cpu_in_group(original: Callable[..., None], config: Any, *arguments: Any, **named: Any) -> None:
    """A group may serve the accelerator alone, but staging and scripts on CPU tensors need the CPU too."""
    original(config, *arguments, **named)
    if config.device_backend_map.get("anygpu") == dist.Backend.GLOO:
        config.device_backend_map = {"cpu": dist.Backend.GLOO} | config.device_backend_map


def _barrier_on_the_host(original: Callable[..., Any], group: Any, *arguments: Any, **named: Any) -> Any:
    """It would open a GPU for a script on the CPU, and the GPU of its rank's number where ranks share one."""
    for options in (*arguments, *named.values()):
        if isinstance(options, dist.BarrierOptions) and options.device.type == "anygpu":
            options.device, options.device_ids = torch.device("cpu"), []
    return original(group, *arguments, **named)


def _wrap_kernel(name: str, staged: Callable[..., Any]) -> None:
    if not hasattr(torch.ops.c10d, name):  # the set differs between PyTorch versions
        return
    # This releases the GIL, which gloo's threads may wait for while they hold the lock of its queue.
    operator = getattr(torch.ops.c10d, name).default

    @_disable_dynamo  # a compiled function would trace into it
    def kernel(*arguments: Any) -> Any:
        return staged(operator, *arguments)

    _library.impl(name, kernel, "PrivateUse1")


def _download(tensors: Any) -> Any:
    # gloo exchanges raw memory, so every rank must use the same layout.
    return tree_map_only(torch.Tensor, lambda t: t.detach().cpu().contiguous(), tensors)


def _allocate(tensors: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="cpu"), tensors)


def _upload(tensors: Any, staged: Any) -> None:
    for tensor, host in zip(tree_leaves(tensors), tree_leaves(staged), strict=True):
        # As on other devices, autograd does not see what a collective writes.
        tensor.data.copy_(host)
        # gloo's Work and its future hand out `host` as the result, which DistributedDataParallel reads.
        host.data = tensor


def _collective(stage: Callable[[Any], Any], kernel: Kernel, outputs: Any, *arguments: Any) -> Any:
    """Finishes before it returns, since gloo's Work could not be made to wait for the upload too."""
    staged = stage(outputs)
    result = kernel(staged, *_download(arguments))
    work = result[1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).wait()
    _upload(outputs, staged)
    return (outputs, work) if isinstance(result, tuple) else work


def _send(kernel: Kernel, *arguments: Any) -> Any:
    return kernel(*_download(arguments))


def _receive(kernel: Kernel, outputs: list[torch.Tensor], *arguments: Any) -> Any:
    staged = _allocate(outputs)
    return _Receipt(dist.Work.unbox(kernel(staged, *arguments)), outputs, staged).boxed()


class _Receipt(dist.Work):
    """A receive that ends in `wait`, as gloo's do, so that two ranks can both post one before they send."""

    def __init__(self, work: dist.Work, outputs: list[torch.Tensor], staged: list[torch.Tensor]) -> None:
        super().__init__()
        self._work, self._outputs, self._staged = work, outputs, staged
        _pending.add(self)

    @_disable_dynamo
    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self in _pending:
            if not self._work.wait(timeout):
                return False
            _upload(self._outputs, self._staged)
            _pending.remove(self)
        return True

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def _source_rank(self) -> int:
        return self._work._source_rank()

    source_rank = _source_rank


# The dispatcher keeps only the C++ half of a Work alive.
_pending: set[_Receipt] = set()
