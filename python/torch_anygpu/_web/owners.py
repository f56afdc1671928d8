"""The modules and optimizers that a function uses: they name its state, and must be put back as they were."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn, optim
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.optim.swa_utils import AveragedModel


class Owners:
    def __init__(self) -> None:
        self._modules: dict[nn.Module, None] = {}
        self._states: dict[Optimizer, dict[Tensor, dict[str, Any]]] = {}
        self.counts_steps_on_host = False
        # A step changes these before any hook could tell that they are its own.
        kinds = (Tensor, Optimizer, LRScheduler, AveragedModel)
        found = [x for x in gc.get_objects() if issubclass(type(x), kinds)]
        tensors = (x for x in found if type(x) in (Tensor, nn.Parameter))
        self._gradients = {x: x.grad for x in tensors if x.is_leaf and x.requires_grad}
        self.schedulers = [x for x in found if isinstance(x, LRScheduler)]
        self._averages = [x for x in found if isinstance(x, AveragedModel) and hasattr(x, "avg_fn")]
        groups = [group for x in found if isinstance(x, Optimizer) for group in _groups(x)]
        self._settings = [(live, dict(live)) for live in (*groups, *map(vars, self.schedulers))]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with (
                register_module_forward_pre_hook(self._see_module),
                register_optimizer_step_pre_hook(self._see_optimizer),
            ):
                yield
        finally:
            for optimizer, state in self._states.items():
                optimizer.state.clear()
                optimizer.state.update(state)
            for parameter, gradient in self._gradients.items():
                parameter.grad = gradient
            for live, saved in self._settings:
                live.update(saved)

    def is_idle_count(self, value: object) -> bool:
        """Some of PyTorch's classes count steps on the host, and compute nothing from the count."""
        steps = (
            state.get("step")
            for optimizer in self._states
            if type(optimizer) in (optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop)
            and not any(group.get("lr_decay") for group in optimizer.param_groups)
            for state in optimizer.state.values()
        )
        updates = (average.n_averaged for average in self._averages if _is_exponential(average))
        return any(count is value for count in (*steps, *updates))

    def _see_module(self, module: nn.Module, _: Any) -> None:
        self._modules[module] = None

    def _see_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        steps = (state["step"] for state in optimizer.state.values() if "step" in state)
        self.counts_steps_on_host |= any(not isinstance(x, Tensor) or x.is_cpu for x in steps)
        if optimizer in self._states:
            return
        # The recording restores what is on the device.
        self._states[optimizer] = {
            parameter: {
                key: x.clone() if isinstance(x, Tensor) and x.is_cpu else x for key, x in state.items()
            }
            for parameter, state in optimizer.state.items()
        }

    def named_tensors(self) -> dict[Tensor, str]:
        """Names as in `state_dict`, after the owner's number where there are several."""
        inner = {child for module in self._modules for child in module.modules() if child is not module}
        owned = ([*m.named_parameters(), *m.named_buffers()] for m in self._modules if m not in inner)
        modules = [tensors for tensors in owned if tensors]
        names: dict[Tensor, str] = {}
        for number, tensors in enumerate(modules):
            for name, tensor in tensors:
                names.setdefault(tensor, f"module{number}.{name}" if len(modules) > 1 else name)
        for number, optimizer in enumerate(self._states):
            prefix = f"optimizer{number}" if len(self._states) > 1 else "optimizer"
            for parameter in _parameters(optimizer):
                name = names.setdefault(parameter, f"parameter{len(names)}")
                for key, value in optimizer.state.get(parameter, {}).items():
                    if isinstance(value, Tensor):
                        names.setdefault(value, f"{prefix}.{name}.{key}")
        return names


def _is_exponential(average: AveragedModel) -> bool:
    function = average.multi_avg_fn or average.avg_fn
    return getattr(function, "__qualname__", "").startswith(("get_ema_multi_avg_fn.", "get_ema_avg_fn."))


def _groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    """One whose constructor failed has none."""
    return list(vars(optimizer).get("param_groups", []))


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
