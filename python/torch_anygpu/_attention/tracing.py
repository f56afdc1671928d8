"""Turns flex_attention's score and mask functions into one program.

They run once on scalars of the CPU, and so does autograd for their derivatives. So PyTorch decides each
dtype, and what a derivative is at a kink.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_anygpu._attention.lowering import Lowering
from torch_anygpu._attention.program import Line, Number, Operand, Program, Untraceable
from torch_anygpu._patching import Function


class Trace(NamedTuple):
    text: str
    numbers: list[Number]
    tables: list[int]  # the places of the tensors among all that the two functions capture
    learned: list[int]  # the tables that get a gradient


def trace(
    score_mod: Function, of_score: Sequence[Any], mask_mod: Function, of_mask: Sequence[Any], learns: bool
) -> Trace:
    """`of_score` and `of_mask` are what they capture. With `learns`, the program has derivatives too."""
    tracer = _Tracer(learns)
    with _apart_from_the_program(), tracer:
        score = tracer.input(tracer.program.argument(0, torch.float32), learns)
        place = [tracer.input(tracer.program.argument(n, torch.int64)) for n in range(1, 5)]
        captured = [tracer.capture(x, n) for n, x in enumerate([*of_score, *of_mask])]
        changed = score_mod(score, *place, *captured[: len(of_score)])
        shown = mask_mod(*place, *captured[len(of_score) :])
        if (changed.dtype, shown.dtype) != (torch.float32, torch.bool):
            raise Untraceable(f"they give {changed.dtype} and {shown.dtype}, not float32 and bool")
        if tracer.operand(shown) is not True:
            tracer.output("mask", shown)
        if tracer.operand(changed) != tracer.operand(score):
            tracer.output("score", changed)
        learned = _add_derivatives(tracer, score, changed) if learns else []
    return Trace(tracer.program.text, tracer.program.numbers, tracer.tables, learned)


def _add_derivatives(tracer: "_Tracer", score: Tensor, changed: Tensor) -> list[int]:
    elements = [element for _, element in tracer.elements]
    slope, *partials = torch.autograd.grad(changed, [score, *elements], allow_unused=True)
    if slope is None:
        raise Untraceable("the new score does not depend on the old one")
    if tracer.operand(slope) != 1:
        tracer.output("slope", slope)
    learned = set()
    for (table, element), partial in zip(tracer.elements, partials, strict=True):
        if partial is not None:
            tracer.output("partial", element, partial)
            learned.add(table)
    return sorted(learned)


@contextlib.contextmanager
def _apart_from_the_program() -> Iterator[None]:
    """A checkpoint, for one, counts what autograd saves."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autograd.set_detect_anomaly(False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
    ):
        yield


class _Tracer(TorchDispatchMode):
    """A scalar is known by its address, which its views share. One that has no line is a constant."""

    def __init__(self, learns: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.program = Program()
        self.tables: list[int] = []
        self.elements: list[tuple[int, Tensor]] = []  # that need a gradient, each with its table
        self._learns = learns
        self._lines: dict[int, Line] = {}
        self._inputs: set[int] = set()
        self._kept: list[Tensor] = []  # so that no address is used again
        self._decomposing: set[Any] = set()

    def input(self, line: Line, requires_grad: bool = False) -> Tensor:
        scalar = self._scalar_for(line)
        self._inputs.add(scalar.data_ptr())
        return scalar.requires_grad_(requires_grad)

    def capture(self, value: Any, place: int) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_cpu and value.dim() == 0 and not (value.requires_grad and self._learns):
            copy = value.detach().clone()
            self._kept.append(copy)
            self._inputs.add(copy.data_ptr())
            return copy
        if value.device.type != "anygpu" or value.layout != torch.strided or value.numel() == 0:
            raise Untraceable("a captured tensor is empty, sparse or on another device")
        self.tables.append(place)
        return _Table(self, len(self.tables) - 1, value)[()]

    def load(self, table: int, tensor: Tensor, indices: Sequence[Tensor | int]) -> Tensor:
        lines = [self.program.cast(self.operand(index), torch.int64) for index in indices]
        element = self.input(
            self.program.load(table, tensor.dtype, lines), self._learns and tensor.requires_grad
        )
        if element.requires_grad:
            self.elements.append((table, element))
        return element

    def operand(self, x: Tensor | Number) -> Operand:
        if not isinstance(x, Tensor):
            return x
        if x.dim() != 0 or not x.is_cpu:
            raise Untraceable("it computes with a tensor that is not a scalar")
        return self._lines.get(x.data_ptr()) or x.item()

    def output(self, name: str, *scalars: Tensor) -> None:
        self.program.output(name, *(self.program.cast(self.operand(x), x.dtype) for x in scalars))

    def _scalar_for(self, line: Line) -> Tensor:
        return self._bind(torch.ones((), dtype=line.dtype, device="cpu"), line)

    def _bind(self, scalar: Tensor, line: Line) -> Tensor:
        self._kept.append(scalar)
        self._lines[scalar.data_ptr()] = line
        return scalar

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: "cpu" if name == "device" else x for name, x in (kwargs or {}).items()}
        name = func.overloadpacket.__name__
        if name in ("lift_fresh", "lift_fresh_copy"):  # from torch.tensor()
            return args[0].to("cpu", copy=True)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        changes_input = func._schema.is_mutable and any(x.data_ptr() in self._inputs for x in tensors[:1])
        if torch.Tag.nondeterministic_seeded in func.tags or changes_input or "out" in kwargs:
            raise Untraceable(f"it calls {func}")
        is_constant = all(x.data_ptr() not in self._lines for x in tensors)
        if is_constant or func.is_view or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)
        if not func._schema.is_mutable:
            return self._compute(func, args, kwargs)
        functional = getattr(getattr(torch.ops.aten, name.removesuffix("_")), func._overloadname)
        result = self._compute(functional, args, kwargs)
        return self._bind(args[0], self.program.cast(self.operand(result), args[0].dtype))

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or result.dim() != 0:
            raise Untraceable(f"it calls {func}")
        lowering = Lowering(self.program, result.dtype, lambda: torch.result_type(*args))
        if rule := lowering.rule_for(func.overloadpacket.__name__):
            operands, options = tree_map_only(Tensor, self.operand, (args, kwargs))
            return self._scalar_for(rule(*operands, **options))
        return self._decompose(func, args, kwargs)

    def _decompose(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        from torch._decomp import decomposition_table

        parts = getattr(func, "impl_aten", None) or decomposition_table.get(func)
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            parts = func.decompose
        if parts is None or func in self._decomposing:
            raise Untraceable(f"it calls {func}")
        self._decomposing.add(func)
        with self:
            result = parts(*args, **kwargs)
        self._decomposing.remove(func)
        return result


class _Table:
    """A captured tensor, with the indices that it has been given so far."""

    def __init__(self, tracer: _Tracer, number: int, tensor: Tensor, indices: tuple[Any, ...] = ()) -> None:
        self._tracer, self._number, self._tensor, self._indices = tracer, number, tensor, indices
        self.shape = tensor.shape[len(indices) :]

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def __getitem__(self, key: Any) -> Any:
        indices = (*self._indices, *(key if isinstance(key, tuple) else [key]))
        is_index = (
            type(x) is int or getattr(x, "dtype", None) in (torch.int32, torch.int64) for x in indices
        )
        if not all(is_index) or len(indices) > self._tensor.dim():
            raise Untraceable(
                "it indexes a captured tensor with something other than an integer for each axis"
            )
        if len(indices) < self._tensor.dim():
            return _Table(self._tracer, self._number, self._tensor, indices)
        return self._tracer.load(self._number, self._tensor, indices)

    def __getattr__(self, name: str) -> Any:
        raise Untraceable(f"it uses {name} of a whole captured tensor")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.index, torch.ops.aten.index.Tensor):  # as exported graphs have it
            return args[0][tuple(args[1])]
        raise Untraceable(f"it calls {func} on a whole captured tensor")
