"""What a region saves for given shapes and dtypes, and the code of its two passes."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .schedule import Code, schedule
from .trace import Held, Saver, Trace
from .values import Value, aten, sources


class Backward(NamedTuple):
    """A backward pass that asks for the gradients of some inputs."""

    code: Code  # from the upstream gradient, the `needed` inputs, the others and `held` to the gradients
    wanted: list[int]  # in the order of the gradients
    savers: frozenset[Saver]  # those that eager mode would run. Without any, the code takes nothing saved.
    held: list[Held]


@dataclass(frozen=True)
class Plan:
    """Inputs go by their places among the region's arguments."""

    trace: Trace
    is_inlined: Callable[[Value], bool]
    forward: Code  # from the tensor inputs to the result and the `others`
    needed: list[int]  # as they were in the forward pass, by derivatives of any order
    others: list[Value]  # that it saves
    learning: list[int]  # the last one's gradient may take its memory
    _backwards: dict[tuple[int, ...], Backward] = field(default_factory=dict)

    def backward(self, wanted: tuple[int, ...]) -> Backward:
        if wanted not in self._backwards:
            trace = self.trace
            savers = frozenset(saver for saver in trace.savers if not saver.leads_to.isdisjoint(wanted))
            held = sorted({x for saver in savers for x in saver.holds})
            saved = [*(trace.inputs[i] for i in self.needed), *self.others, *(trace.held[x] for x in held)]
            code = schedule(
                [trace.upstream, *(saved if savers else [])],
                [trace.gradients[i] for i in wanted],
                self.is_inlined,
            )
            self._backwards[wanted] = Backward(code, list(wanted), savers, held)
        return self._backwards[wanted]

    def is_needed_after(self, spent: frozenset[Saver]) -> bool:
        """Whether eager mode could still run a pass that reads something saved."""
        paths = ([saver for saver in self.trace.savers if i in saver.leads_to] for i in self.learning)
        return any(path and spent.isdisjoint(path) for path in paths)


def plan_for(trace: Trace, exposed: Collection[int]) -> Plan | None:
    """None if eager mode does as well."""
    eagerly_saved = {value.base for value in trace.saved}
    # A hook on a saved result would see second derivatives pass, and a change to it would be an error.
    if trace.result.base in eagerly_saved or trace.result.base.operator is None:
        return None
    largest = max((value.elements for value in trace.forward if value.is_pointwise), default=0)
    forward, numbers = set(trace.forward), {value: i for i, value in trace.inputs.items()}

    def is_inlined(value: Value) -> bool:
        return value.is_pointwise and value.elements >= largest

    def is_saved(value: Value) -> bool:
        return value in forward and not value.is_view and not is_inlined(value)

    read = sources(trace.gradients.values(), is_saved)
    held = {trace.inputs[x.number] for x in trace.held}
    needed = sources([*(x for x in trace.saved if x.base not in held), *read], numbers.__contains__)
    others = [value for value in read if value not in numbers]
    # An input that is both needed and held counts twice, since the needed one is a copy.
    gain = _bytes(eagerly_saved) + _bytes(_sparse_gradients(trace)) - _bytes([*needed, *others, *held])
    if largest == 0 or gain < largest or trace.result.base in others:
        return None
    copied = {numbers[value] for value in needed}.intersection(exposed)
    # Eager mode's nodes would be made again on the copy, and its views would not map onto the input.
    if any(x.is_view and x.number in copied and not trace.inputs[x.number].is_dense for x in trace.held):
        return None
    return Plan(
        trace=trace,
        is_inlined=is_inlined,
        forward=schedule(list(trace.inputs.values()), [trace.result, *others], is_inlined),
        needed=[numbers[value] for value in needed],
        others=others,
        learning=sorted(trace.gradients, key=lambda i: (trace.gradients[i].bytes, i in copied)),
    )


def _sparse_gradients(trace: Trace) -> list[Value]:
    """The scores of each likelihood. Eager mode stores a gradient as large, which is nearly all zeros."""
    return [value.args[0] for value in trace.forward if value.operator is aten.nll_loss_forward.default]


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.bytes for value in values)
