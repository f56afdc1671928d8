"""One call of a region, from its forward pass to its last backward pass."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_anygpu._replay.backward import ALREADY_FREED, HeldInput, hold, outside_vmap, unpack_held
from torch_anygpu._replay.node import CallNode
from torch_anygpu._replay.saves import SavedInput
from torch_anygpu._replay.tensors import Layout

from .plan import Backward, Plan
from .saved import Saved
from .schedule import running_code
from .trace import Held, Saver


class Call:
    def __init__(self, function: Callable[..., Tensor], plan: Plan, inputs: Sequence[Any]) -> None:
        self._function, self._plan, self._autocast = function, plan, autocast_state()
        self._layouts = [Layout.of(x) if isinstance(x, Tensor) else x for x in inputs]
        self._saved: Saved | None = None  # the needed inputs, and then the plan's others
        self._held: dict[Held, Saved] = {}
        self._spent: frozenset[Saver] = frozenset()  # eager mode would have freed what these saved
        self._owns_spare = False  # the last gradient may be written over what is saved of its input

    def forward(self, inputs: Sequence[Any], exposed: frozenset[int], exclusive: frozenset[int]) -> Tensor:
        plan, last = self._plan, self._plan.learning[-1]
        # No version shows a write through `.data`, so only a copy is sure to stay as it is.
        protected = [x.clone() if i in exposed and i in plan.needed else x for i, x in enumerate(inputs)]
        # The inputs themselves, since a copy may have other strides, and the result's follow from them.
        tensors = [inputs[i] for i in plan.trace.inputs]
        with running_code(tensors[0].get_device()), torch._C._AutoDispatchBelowADInplaceOrView():
            result, *others = plan.forward(*tensors)
        self._saved = Saved([*(protected[i] for i in plan.needed), *others], inputs[last])
        for held in plan.trace.held:
            x = inputs[held.number]
            self._held[held] = Saved([x[...] if held.is_view else x], inputs[last])
        self._owns_spare = last in plan.needed and last in exposed | exclusive and not has_saving_hooks()
        attached: Tensor = _Recomputation.apply(self, [result], *(protected[i] for i in plan.learning))
        return attached

    def backward(self, upstream: Tensor | None, needed: Sequence[bool]) -> list[Tensor | None]:
        """`needed` and the gradients are in the order of the plan's learning inputs."""
        plan = self._plan
        backward = plan.backward(tuple(i for i, wants in zip(plan.learning, needed, strict=True) if wants))
        if not self._spent.isdisjoint(backward.savers):
            raise RuntimeError(ALREADY_FREED)
        saved = self._saved.unpack() if self._saved and backward.savers else ()
        held = {x: self._held[x].unpack()[0] for x in backward.held}
        keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        spent = self._spent if keeps_graph else self._spent | backward.savers
        is_last = not keeps_graph and not plan.is_needed_after(spent)

        found: Sequence[Tensor | None]
        if upstream is None:
            found = [None] * len(backward.wanted)
        elif torch.is_grad_enabled() or not _is_plain(upstream):
            found = self._by_autograd(backward.wanted, upstream, saved, held)
        else:
            spare = None
            if is_last and saved and needed[-1] and self._owns_spare:
                spare = saved[plan.needed.index(plan.learning[-1])].data
                self._spent = spent  # also if the pass fails halfway
            found = _by_plan(backward, [upstream, *saved, *held.values()], spare)

        self._spent = spent
        if is_last:
            self._saved, self._held = None, {}
        return list(map(dict(zip(backward.wanted, found, strict=True)).get, plan.learning))

    def _by_autograd(
        self, wanted: list[int], upstream: Tensor, saved: Sequence[Tensor], held: dict[Held, Tensor]
    ) -> Sequence[Tensor]:
        """Runs the region again to get eager mode's nodes, which serve any kind of backward pass."""
        plan = self._plan
        self._owns_spare = False  # those nodes may outlive this one
        known = {x.number: tensor for x, tensor in held.items()} | dict(zip(plan.needed, saved, strict=False))
        changing: dict[Held, Tensor | Saved] = {x: y for x, y in held.items() if y is not known[x.number]}
        if torch.is_grad_enabled() and saved:
            # Second derivatives also reach the nodes that made what this pass reads.
            beyond = [x for x in self._held if x not in held and x.number in plan.needed]
            changing |= {x: _unless_changed(self._held[x]) for x in beyond}
        is_enabled, dtype = self._autocast
        with outside_vmap(), torch.enable_grad(), torch.autocast("anygpu", dtype, is_enabled):
            inputs = [_stand_in(known.get(i, x), i in plan.learning) for i, x in enumerate(self._layouts)]
            with _saving_instead(inputs, changing) if changing else nullcontext():
                result = self._function(*inputs)
        learning = [inputs[i] for i in wanted]
        return torch.autograd.grad(result, learning, upstream, create_graph=torch.is_grad_enabled())


class _Recomputation(CallNode):
    """Profiles and errors show this name."""


def _by_plan(backward: Backward, inputs: list[Tensor], spare: Tensor | None) -> Sequence[Tensor]:
    # Autograd must know which gradients are views, or two leaves could take the same memory as their `.grad`.
    with running_code(inputs[0].get_device()):
        gradients = backward.code(*inputs)
        # The last kernel is still held back. It writes over the input that it reads, and needs no memory.
        if spare is not None and spare.stride() == gradients[-1].stride():
            gradients[-1] = spare.copy_(gradients[-1])
    return gradients


def _stand_in(x: Tensor | Layout | float, learns: bool) -> Any:
    """No derivative depends on an input that was not saved. A view keeps this pass from calling hooks."""
    if isinstance(x, Layout):
        return x.empty().fill_(1).requires_grad_(learns)
    if not isinstance(x, Tensor):
        return x
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_(learns)


def _unless_changed(saved: Saved) -> Tensor | Saved:
    """A change in place is an error only for a pass that reads the tensor."""
    try:
        return saved.unpack()[0]
    except RuntimeError:
        return saved


def _saving_instead(
    stand_ins: Sequence[Any], held: dict[Held, Tensor | Saved]
) -> torch.autograd.graph.saved_tensors_hooks:
    """The nodes get an input as it is now, though the values that they save follow from it as it was."""

    def pack(x: Tensor) -> Tensor | HeldInput | Saved:
        for (number, is_view), now in held.items():
            old = stand_ins[number]
            if is_view == (x is old) or x.untyped_storage() is not old.untyped_storage():
                continue
            if isinstance(now, Saved):
                return now
            if not is_view:
                return hold(SavedInput(number, None), now)
            if now.stride() == old.stride():
                view = x.shape, x.stride(), int(x.storage_offset() - old.storage_offset())
                return hold(SavedInput(number, view), now)
        return x.detach()

    def unpack(packed: Tensor | HeldInput | Saved) -> Tensor:
        return packed.unpack()[0] if isinstance(packed, Saved) else unpack_held(packed)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _is_plain(upstream: Tensor) -> bool:
    return is_autograd_plain() and not torch._C._dispatch_isTensorSubclassLike(upstream)


def is_autograd_plain() -> bool:
    return not (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.is_anomaly_enabled()
    )


def has_saving_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def autocast_state() -> tuple[bool, torch.dtype]:
    return torch.is_autocast_enabled("anygpu"), torch.get_autocast_dtype("anygpu")
