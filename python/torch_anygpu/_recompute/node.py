"""The call that stands for a region in a graph, and the node that stands for it in autograd."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_anygpu._replay.backward import outside_vmap
from torch_anygpu._replay.tensors import Layout

from .plan import Plan, plan_for
from .regions import Region, is_large
from .schedule import running_code
from .trace import trace

# Later kinds of calls run the plain way. None is forgotten, since a checkpoint must find its first choice.
_MOST_KINDS = 256


class _Plans:
    """Those of all regions with the same code, such as a model's layers have."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self.function = module.forward
        self._known: dict[Hashable, Plan | None] = {}

    def find(self, inputs: Sequence[Any]) -> Plan | None:
        if not all(type(x) in (Tensor, torch.nn.Parameter, int, float) for x in inputs):
            return None
        kind = _autocast(), torch.get_default_dtype(), *map(_kind_of, inputs)
        if kind not in self._known and len(self._known) < _MOST_KINDS:
            self._known[kind] = self._make(inputs)
        return self._known.get(kind)

    def _make(self, inputs: Sequence[Any]) -> Plan | None:
        try:
            traced = trace(self.function, inputs)
        except Exception:  # the plain call raises what is the caller's
            return None
        return plan_for(traced)


_plans_by_code: weakref.WeakValueDictionary[str, _Plans] = weakref.WeakValueDictionary()


class Recomputed:
    def __init__(self, region: Region) -> None:
        module = region.extract()
        self._plans = _plans_by_code.setdefault(module.code, _Plans(module))
        self._exposed, self._exclusive = region.exposed, region.exclusive

    def run(self, *inputs: Any) -> Any:
        may_pay = torch.is_grad_enabled() and any(map(is_large, inputs)) and _is_autograd_plain()
        plan = self._plans.find(inputs) if may_pay else None
        if plan is None:
            return self._plans.function(*inputs)
        copied = self._exposed.intersection(plan.unprotected)
        protected = [x.clone() if i in copied else x for i, x in enumerate(inputs)]
        last = plan.learning[-1]
        owns_spare = last in copied or (last in self._exclusive and last in plan.needed)
        return _Recomputation.apply(_Call(self._plans.function, plan, inputs, owns_spare), *protected)


class _Call(NamedTuple):
    function: Callable[..., Tensor]
    plan: Plan
    inputs: Sequence[Any]
    owns_spare: bool  # the last gradient may be written over what is saved of its input


class _Recomputation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, *protected: Any) -> Tensor:
        context.function, plan, inputs, owns_spare = call
        # The inputs themselves, since a copy may have other strides, and the result's follow from them.
        tensors = [inputs[i] for i in plan.tensors]
        with running_code(tensors[0].get_device()):
            result, *others = plan.forward(*tensors)
        context.save_for_backward(*(protected[i] for i in plan.needed), *others)
        context.set_materialize_grads(False)
        context.plan, context.autocast = plan, _autocast()
        context.layouts = [Layout.of(x) if isinstance(x, Tensor) else x for x in inputs]
        has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        context.owns_spare = owns_spare and not has_hooks
        return result

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(context: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, gradients = context.saved_tensors, {}
        if upstream is not None:
            is_ordinary = (
                not torch.is_grad_enabled()
                and _is_autograd_plain()
                and not torch._C._dispatch_isTensorSubclassLike(upstream)
            )
            found = (_by_plan if is_ordinary else _by_autograd)(context, upstream, saved)
            gradients = dict(zip(context.plan.learning, found, strict=True))
        return None, *map(gradients.get, range(len(context.layouts)))


def _by_plan(context: Any, upstream: Tensor, saved: Sequence[Tensor]) -> Sequence[Tensor]:
    plan: Plan = context.plan
    spare = None
    if context.owns_spare and not torch._C._autograd._get_current_graph_task_keep_graph():
        spare = saved[plan.needed.index(plan.learning[-1])].data
    with running_code(upstream.get_device()):
        gradients = plan.backward(upstream, *saved)
        # The last kernel is still held back. It writes over the input that it reads, and needs no memory.
        if spare is not None and spare.stride() == gradients[-1].stride():
            gradients[-1] = spare.copy_(gradients[-1])
    return gradients


def _by_autograd(context: Any, upstream: Tensor, saved: Sequence[Tensor]) -> Sequence[Tensor]:
    """Runs the region again to get eager mode's nodes, which serve any kind of backward pass."""
    plan: Plan = context.plan
    context.owns_spare = False  # those nodes may outlive this one
    known = dict(zip(plan.needed, saved, strict=False))
    is_enabled, dtype = context.autocast
    with outside_vmap(), torch.enable_grad(), torch.autocast("anygpu", dtype, is_enabled):
        inputs = [_stand_in(known.get(i, x), i in plan.learning) for i, x in enumerate(context.layouts)]
        result = context.function(*inputs)
    learning = [inputs[i] for i in plan.learning]
    return torch.autograd.grad(result, learning, upstream, create_graph=torch.is_grad_enabled())


def _stand_in(x: Tensor | Layout | float, learns: bool) -> Any:
    """No derivative depends on an input that was not saved. A view keeps this pass from calling hooks."""
    if isinstance(x, Layout):
        return x.empty().fill_(1).requires_grad_(learns)
    if not isinstance(x, Tensor):
        return x
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_(learns)


def _is_autograd_plain() -> bool:
    return not (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.is_anomaly_enabled()
    )


def _autocast() -> tuple[bool, torch.dtype]:
    return torch.is_autocast_enabled("anygpu"), torch.get_autocast_dtype("anygpu")


def _kind_of(x: Any) -> Hashable:
    return (
        (x.shape, x.stride(), x.dtype, x.device, x.requires_grad) if isinstance(x, Tensor) else (type(x), x)
    )
