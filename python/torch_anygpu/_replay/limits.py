"""The code that a replay can stand in for, and the state of the thread that it depends on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends, sdpa_kernel

# These only launch kernels, or set `Modes`. Other code may have effects on the host, which a replay skips.
_PURE_MODULES = {
    *("builtins", "math", "_operator", "einops.einops"),
    *("torch", "torch._tensor", "torch.functional", "torch.nn.functional", "torch.nn.init"),
    *("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special"),
    *("torch.amp.autocast_mode", "torch.nn.attention"),
    *(f"torch._ops.{library}" for library in ("aten", "prims", "bitsandbytes", "torchao", "torchvision")),
}
_PURE_INTERNALS = (
    torch._C._set_grad_enabled,
    torch._C._log_api_usage_once,
    torch._C._are_functorch_transforms_active,
)
_PURE_OF_OURS = {"anygpu.packed_linear", "anygpu.differentiable_packed_linear", "anygpu.unpack"}
# These see or change where a tensor lies, or what autograd knows of it.
_BEYOND_VALUES = re.compile(
    r"as_strided|storage|data_ptr|resize|hook|retain_grad|^(set_|setattr|backward|_print)\b"
)


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise RuntimeError(otherwise)


def check_operations(graph: torch.fx.GraphModule) -> None:
    # Backwards, so that a checkpoint is named, and not the body that is fetched for it.
    for node in reversed(graph.graph.nodes):
        name = getattr(node.target, "__name__", str(node.target))
        require(
            node.op in ("placeholder", "output") or (_is_pure(node) and not _BEYOND_VALUES.search(name)),
            f"it uses {name}, which may do more than launch kernels",
        )


def _is_pure(node: torch.fx.Node) -> bool:
    if node.op != "call_function":
        return node.op == "call_method"
    return (
        getattr(node.target, "__module__", None) in _PURE_MODULES
        or getattr(node.target, "__objclass__", None) is torch._C.TensorBase
        or node.target in _PURE_INTERNALS
        or str(node.target).removesuffix(".default") in _PURE_OF_OURS
    )


def is_thread_plain(device: torch.device) -> bool:
    """Whether nothing watches or transforms this thread's operators, or what they save for autograd."""
    return (
        torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        and torch._C._len_torch_dispatch_stack() == 0
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and not torch.is_anomaly_enabled()
        and torch.ops.anygpu.runs_launches(device.index)
    )


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Modes(NamedTuple):
    """The switches that decide which kernels an operator launches."""

    has_grad: bool
    is_inference: bool
    is_deterministic: bool
    autocasts: bool
    autocast_dtype: torch.dtype
    caches_casts: bool
    attention: tuple[SDPBackend, ...]

    @classmethod
    def current(cls) -> Self:
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            torch.is_autocast_enabled("anygpu"),
            torch.get_autocast_dtype("anygpu"),
            torch.is_autocast_cache_enabled(),
            tuple(_cur_sdpa_kernel_backends()),
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Afterwards the thread is as it was, even if the block has raised inside an autocast of its own."""
        with (
            torch.inference_mode(self.is_inference),
            torch.set_grad_enabled(self.has_grad),
            torch.autocast("anygpu", self.autocast_dtype, self.autocasts, self.caches_casts),
            sdpa_kernel(list(self.attention)),
        ):
            depth = torch.autocast_increment_nesting()
            try:
                yield
            finally:
                while torch.autocast_decrement_nesting() >= depth:
                    pass
