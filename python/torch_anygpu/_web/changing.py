"""Stand-ins for values that change from call to call, which note whether anything depends on them."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Uses:
    """The names of changing numbers, by what was done with them."""

    decisive: list[str] = field(default_factory=list)  # something that another value could change
    within_bounds: set[str] = field(default_factory=set)  # a comparison that their bounds decide


class ChangingNumber:
    """It acts as `value`. In all later calls the number will be between `low` and `high`."""

    def __init__(
        self, value: Any, name: str, uses: Uses, low: float = -math.inf, high: float = math.inf
    ) -> None:
        self.value, self.origin, self.uses, self.low, self.high = value, name, uses, low, high

    def use(self) -> Any:
        self.uses.decisive.append(self.origin)
        return self.value

    def compute(self, function: Callable[..., Any], other: Any, is_reflected: bool) -> Any:
        def apply(own: Any) -> Any:
            return function(plain(other), own) if is_reflected else function(own, plain(other))

        if not isinstance(other, int | float):
            return apply(self.use())
        is_shift = function is operator.add or (function is operator.sub and not is_reflected)
        bounds = (apply(self.low), apply(self.high)) if is_shift and other is plain(other) else ()
        return ChangingNumber(apply(self.value), self.origin, self.uses, *bounds)

    def compare(self, function: Callable[..., Any], other: Any) -> Any:
        if type(other) not in (bool, int, float):
            return function(self.use(), plain(other))
        if function in (operator.eq, operator.ne):
            is_decided = not self.low <= other <= self.high
        else:
            is_decided = function(self.low, other) == function(self.high, other)
        self.uses.within_bounds.add(self.origin)
        return function(self.value if is_decided else self.use(), other)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)
        return getattr(self.use(), name)

    def __bool__(self) -> bool:
        return bool(self.compare(operator.ne, 0))

    def __neg__(self) -> Any:
        return self.compute(operator.sub, 0, True)

    # Printing is not a use.
    def __format__(self, specification: str) -> str:
        return format(self.value, specification)

    def __repr__(self) -> str:
        return str(self.value)


class CountedIterator:
    """It acts as `value`, which does not show how far it has come."""

    def __init__(self, value: Iterator[Any]) -> None:
        self.value, self.items_taken = value, 0

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        self.items_taken += 1
        return next(self.value)

    def __getattr__(self, name: str) -> Any:
        self.items_taken += name == "send"
        return getattr(self.value, name)


def plain(value: Any) -> Any:
    return value.value if type(value) is ChangingNumber else value


def _define(name: str, method: Callable[..., Any]) -> None:
    setattr(ChangingNumber, f"__{name}__", method)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    _function = getattr(operator, f"__{_name}__")
    _define(_name, lambda self, other, function=_function: self.compute(function, other, False))
    _define(f"r{_name}", lambda self, other, function=_function: self.compute(function, other, True))
for _function in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
    _define(_function.__name__, lambda self, other, function=_function: self.compare(function, other))
for _function in (int, float, operator.index, hash, abs, round, divmod, math.floor, math.ceil, math.trunc):
    _define(_function.__name__, lambda self, *rest, function=_function: function(self.use(), *rest))
