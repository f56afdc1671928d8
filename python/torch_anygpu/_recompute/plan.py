"""What a region saves for given shapes and dtypes, and the code of its two passes."""

from collections.abc import Iterable
from dataclasses import dataclass

from .schedule import Code, schedule
from .trace import Trace
from .values import Value, aten, sources


@dataclass(frozen=True)
class Plan:
    """Inputs go by their places among the region's arguments."""

    forward: Code  # from the tensor inputs to the result, and then what else it saves
    backward: Code  # from the upstream gradient, the `needed` inputs and those others to the gradients
    tensors: list[int]
    needed: list[int]  # by derivatives of any order
    unprotected: list[int]  # those of them that eager mode does not save, and so lets a program change
    learning: list[int]  # in the order of the gradients


def plan_for(trace: Trace) -> Plan | None:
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
    needed = sources([*trace.saved, *read], numbers.__contains__)
    others = [value for value in read if value not in numbers]
    gain = _bytes(eagerly_saved) + _bytes(_sparse_gradients(trace)) - _bytes([*needed, *others])
    if largest == 0 or gain < largest or trace.result.base in others:
        return None
    unprotected = [numbers[value] for value in needed if value not in eagerly_saved]
    # The last gradient may take the memory of its input's copy.
    learning = sorted(trace.gradients, key=lambda i: (trace.gradients[i].bytes, i in unprotected))
    return Plan(
        forward=schedule(list(trace.inputs.values()), [trace.result, *others], is_inlined),
        backward=schedule(
            [trace.upstream, *needed, *others], [trace.gradients[i] for i in learning], is_inlined
        ),
        tensors=list(trace.inputs),
        needed=[numbers[value] for value in needed],
        unprotected=unprotected,
        learning=learning,
    )


def _sparse_gradients(trace: Trace) -> list[Value]:
    """The scores of each likelihood. Eager mode stores a gradient as large, which is nearly all zeros."""
    return [value.args[0] for value in trace.forward if value.operator is aten.nll_loss_forward.default]


def _bytes(values: Iterable[Value]) -> int:
    return sum(value.bytes for value in values)
