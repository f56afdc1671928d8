"""State on the host that a function changes at every call, and that the browser would leave frozen.

Equal calls prove little: a scheduler may change nothing for a thousand steps. So the numbers that the second
call changes are replaced by stand-ins for the third, which tell a counter that is only kept from one that
decides something.
"""

import contextlib
import functools
import itertools
import math
import numbers
import operator
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from .._patching import Function, briefly
from .changing import ChangingNumber, CountedIterator, Uses, plain
from .reachable import Variable, variables

_MOST_ELEMENTS = 1024  # a larger tensor on the CPU holds data
_CPU_GENERATOR = "the CPU's random numbers"
_DRAW = "a random number from the CPU"

_drawing_with = briefly(__name__, "torch", "rand")


class HostState:
    def __init__(self, roots: Mapping[str, object], is_idle: Callable[[object], bool]) -> None:
        """`is_idle` knows values that change and have no effect."""
        self._roots, self._is_idle = {**roots, **_global_generators()}, is_idle
        self._uses = Uses()
        self._changed: set[str] = set()
        self._readings: dict[str, object] = {}
        self._rising: dict[str, tuple[str, int]] = {}

    @property
    def refusal(self) -> str | None:
        if not self._uses.decisive:
            return None
        return (
            f"It depends on {self._uses.decisive[0]}, which changes from call to call on the host, and the "
            "browser would keep one value for ever. Make that value an input, or keep it in an anygpu tensor "
            "and update that in place. A learning rate can be such a tensor."
        )

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        before = variables(self._roots)
        copies = [(x.value, *kept) for x in before.values() if (kept := _contents(x.value))]
        sequences = [(x.value, list(x.value)) for x in before.values() if type(x.value) in (list, deque)]
        for variable in before.values():
            if variable.assign and _is_builtin_iterator(type(variable.value)):
                variable.assign(CountedIterator(variable.value))
        try:
            yield
        except Exception as error:
            # PyTorch takes no stand-in for a number.
            if self.refusal is None and ChangingNumber.__name__ in str(error):
                self._uses.decisive.append(" or ".join(sorted(self._names(before))[:3]) or _DRAW)
            if self.refusal:
                raise RuntimeError(f"The function cannot be exported. {self.refusal}") from error
            raise
        finally:
            for variable in variables(self._roots).values():
                if type(variable.value) in (ChangingNumber, CountedIterator) and variable.assign:
                    variable.assign(variable.value.value)
            for sequence, items in sequences:
                if len(sequence) < len(items):
                    sequence.clear()
                    sequence.extend(items)
            for path, variable in before.items():
                if variable.assign and any(f"{changed} ".startswith(f"{path} ") for changed in self._changed):
                    variable.assign(variable.value)
            for value, contents, put in copies:
                if _reading(value) != _fingerprint(contents):
                    put(contents)

    def _names(self, known: dict[str, Variable]) -> set[str]:
        return {known[path].name for path in self._changed & known.keys()}

    @contextlib.contextmanager
    def finding_changes(self) -> Iterator[None]:
        """For the second call."""
        before = self._read()
        yield
        self._readings, self._rising = {}, {}
        for path, variable in variables(self._roots).items():
            old, new = before.get(path), _reading(variable.value)
            if old is None or new is None or repr(old) == repr(new) or self._is_idle(variable.value):
                continue
            if type(variable.value) in (list, deque):
                if new < old:  # one that grows is a log
                    self._uses.decisive.append(variable.name)
                continue
            self._changed.add(path)
            if not issubclass(type(new), numbers.Real) or variable.assign is None:
                self._readings[path] = new
            elif isinstance(old, int) and isinstance(new, int) and new > old:
                self._rising[path] = variable.name, new
                variable.assign(ChangingNumber(new, variable.name, self._uses, low=new))
            else:
                variable.assign(ChangingNumber(new, variable.name, self._uses))

    @contextlib.contextmanager
    def finding_uses(self) -> Iterator[None]:
        """For the third call. What has no stand-in counts as used if it changes again."""
        with self._lazy_draws():
            yield
        for path, variable in variables(self._roots).items():
            if path in self._readings and repr(_reading(variable.value)) != repr(self._readings[path]):
                self._uses.decisive.append(variable.name)
            if path in self._rising:
                name, low = self._rising[path]
                still_rises = type(variable.value) is ChangingNumber and variable.value.low >= low
                if name in self._uses.within_bounds and not still_rises:
                    self._uses.decisive.append(name)

    def _read(self) -> dict[str, Any]:
        """It keeps no tensor alive, since fusion depends on when they are freed."""
        return {path: _reading(variable.value) for path, variable in variables(self._roots).items()}

    def _lazy_draws(self) -> contextlib.AbstractContextManager[object]:
        """LayerDrop, as in Transformers' speech models, draws a number even where it cannot drop a layer."""
        if _CPU_GENERATOR not in self._readings:
            return contextlib.nullcontext()
        thread = threading.current_thread()

        def draw(rand: Function, *arguments: Any, **options: Any) -> Any:
            is_scalar = (
                arguments in (([],), ((),)) and not options and torch.get_default_device().type == "cpu"
            )
            if is_scalar and threading.current_thread() is thread:
                return ChangingNumber(0.5, _DRAW, self._uses, 0, math.nextafter(1, 0))
            return rand(*arguments, **options)

        return _drawing_with(draw)


def _global_generators() -> dict[str, object]:
    generators = {_CPU_GENERATOR: torch.default_generator, "Python's random numbers": vars(random)["_inst"]}
    if numpy_random := sys.modules.get("numpy.random"):
        generators["NumPy's random numbers"] = numpy_random.mtrand._rand
    return generators


def _contents(value: Any) -> tuple[Any, Callable[[Any], object]] | None:
    """For an object that changes in place: a copy of what it holds, and a function that puts that back."""
    kind, numpy, numpy_random = type(value), sys.modules.get("numpy"), sys.modules.get("numpy.random")
    if kind in (Tensor, nn.Parameter):
        if (
            value.is_cpu
            and value.layout == torch.strided
            and not value.is_nested
            and value.numel() <= _MOST_ELEMENTS
        ):
            return value.detach().clone(), torch.inference_mode()(value.data.copy_)
    elif issubclass(kind, torch._C.Generator):
        if value.device.type == "cpu":
            return value.get_state(), value.set_state
    elif kind is random.Random:
        return value.getstate(), value.setstate
    elif numpy and kind is numpy.ndarray and value.size <= _MOST_ELEMENTS:
        return value.copy(), functools.partial(numpy.copyto, value)
    elif numpy_random and kind is numpy_random.RandomState:
        return value.get_state(), value.set_state
    elif numpy_random and kind is numpy_random.Generator:
        return value.bit_generator.state, functools.partial(setattr, value.bit_generator, "state")
    return None


def _fingerprint(contents: Any) -> str:
    return repr(tree_map(lambda x: x.tolist() if hasattr(x, "tolist") else x, contents))


def _reading(value: Any) -> Any:
    """What tells whether `value` has changed, or None if that is for its members to tell."""
    kind = type(value := plain(value))
    if issubclass(kind, numbers.Real):
        return value
    if kind in (list, deque):
        return len(value)
    if kept := _contents(value):
        return _fingerprint(kept[0])
    if kind is CountedIterator:
        return f"{value.items_taken} taken"
    if kind is GeneratorType and value.gi_frame:
        inner = value.gi_frame.f_locals.values()
        return repr([value.gi_frame.f_lasti, *(x for x in inner if isinstance(x, numbers.Real))])
    if kind is itertools.count:
        return repr(value)
    if _is_builtin_iterator(kind):
        return f"{operator.length_hint(value)} items"
    return None


def _is_builtin_iterator(kind: type) -> bool:
    return issubclass(kind, Iterator) and kind.__module__ in ("builtins", "itertools")
