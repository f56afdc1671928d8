"""What stands for a region in a graph. It chooses between a plan and the plain way at each call."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_anygpu._replay.backward import outside_vmap

from .call import Call, autocast_state, has_saving_hooks, is_autograd_plain
from .plan import Plan, plan_for
from .regions import Region, is_large
from .trace import trace

# Later kinds of calls run the plain way. None is forgotten, since a checkpoint must find its first choice.
_MOST_KINDS = 256


class _Plans:
    """Those of all regions with the same code and exposed inputs, such as a model's layers have."""

    def __init__(self, module: torch.fx.GraphModule, exposed: frozenset[int]) -> None:
        self.function, self.exposed = module.forward, exposed
        self._known: dict[Hashable, Plan | None] = {}

    def find(self, inputs: Sequence[Any]) -> Plan | None:
        if not all(type(x) in (Tensor, torch.nn.Parameter, int, float) for x in inputs):
            return None
        kind = autocast_state(), torch.get_default_dtype(), *map(_kind_of, inputs)
        if kind not in self._known and len(self._known) < _MOST_KINDS:
            self._known[kind] = self._make(inputs)
        return self._known.get(kind)

    def _make(self, inputs: Sequence[Any]) -> Plan | None:
        try:
            traced = trace(self.function, inputs, self.exposed)
        except Exception:  # the plain call raises what is the caller's
            return None
        return plan_for(traced, self.exposed)


_shared_plans: weakref.WeakValueDictionary[Hashable, _Plans] = weakref.WeakValueDictionary()


class Recomputed:
    def __init__(self, region: Region, is_checkpointed: bool) -> None:
        module = region.extract()
        self._plans = _shared_plans.setdefault((module.code, region.exposed), _Plans(module, region.exposed))
        self._exclusive, self._is_checkpointed = region.exclusive, is_checkpointed

    def run(self, *inputs: Any) -> Any:
        may_pay = torch.is_grad_enabled() and any(map(is_large, inputs))
        if may_pay and (self._is_checkpointed or not _is_under_checkpoint()):
            if is_autograd_plain():
                return self._run_by_plan(inputs)
            # A checkpoint or a replay runs this again in its backward pass, and must find the same choice.
            # That pass may be the only one that is batched, or that detects anomalies.
            if has_saving_hooks() and not any(map(_is_transformed, inputs)):
                with outside_vmap():
                    return self._run_by_plan(inputs)
        return self._plans.function(*inputs)

    def _run_by_plan(self, inputs: Sequence[Any]) -> Any:
        plans = self._plans
        if (plan := plans.find(inputs)) is None:
            return plans.function(*inputs)
        return Call(plans.function, plan, inputs).forward(inputs, plans.exposed, self._exclusive)


def _is_under_checkpoint() -> bool:
    """One around the compiled function calls it again, and needs the same tensors to be saved.

    Dynamo may then choose another graph, or none. All that those have in common is what eager mode saves.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and "checkpoint" in str(getattr(hooks[0], "__module__", ""))


def _is_transformed(x: Any) -> bool:
    return isinstance(x, Tensor) and (
        torch._C._functorch.is_functorch_wrapped_tensor(x) or forward_ad.unpack_dual(x).tangent is not None
    )


def _kind_of(x: Any) -> Hashable:
    return (
        (x.shape, x.stride(), x.dtype, x.device, x.requires_grad) if isinstance(x, Tensor) else (type(x), x)
    )
