"""The verdict on one entry in a dtype that the main run leaves out: the right answer, or a clear error."""

import contextlib
import dataclasses
import re
from collections.abc import Callable

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from conformance import exceptions, forms, judging, placing
from conformance.comparing import Mismatch

# The device must compute in these wherever the CPU does.
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
# The device need not compute in these, even where CUDA does.
OPTIONAL = [
    *UNSIGNED,
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    *([torch.bcomplex32] if hasattr(torch, "bcomplex32") else []),
]
DTYPES = [*judging.DTYPES, torch.complex32, *OPTIONAL]

# Errors that speak of PyTorch's or the kernels' insides, and not of the call.
INTERNAL = "INTERNAL ASSERT|a kernel |no kernel takes|two literals|not an operation|share a key|::at|bad_"


def is_tried(entry, dtype):
    if not judging.is_tried(entry, dtype):
        return True
    return dtype in entry.supported_backward_dtypes("cuda") - entry.supported_backward_dtypes("cpu")


def wider_dtypes(dtype):
    if dtype.is_complex:
        ladder = [torch.complex64, torch.complex128]
    else:
        ladder = [torch.float32, torch.float64] if dtype.is_floating_point else [torch.int64, torch.float64]
    return [wide for wide in ladder if wide != dtype and wide.itemsize >= dtype.itemsize]


def recast(arguments, old, new):
    """Tensors and dtypes that were `old`, as `new`."""

    def change(value):
        if isinstance(value, torch.Tensor):
            return value.to(new) if value.dtype == old else value
        return new if value is old else value

    return tree_map(change, arguments)


@dataclasses.dataclass
class Widened:
    """`reference` computed in `wide`, and cast back wherever the device's results are narrow."""

    reference: Callable
    dtype: torch.dtype
    wide: torch.dtype
    results: list  # the device's

    def __call__(self, *positional, **keywords):
        given = positional, dict(keywords)
        out = keywords.pop("out", None)
        arguments = recast((positional, keywords), self.dtype, self.wide)
        results = tree_leaves(self.reference(*arguments[0], **arguments[1]))
        if not any(getattr(x, "dtype", x) is self.dtype for x in tree_leaves(given)):
            return results  # the referee has widened the arguments itself
        for before, after in zip(tree_leaves(positional), tree_leaves(arguments[0]), strict=True):
            if isinstance(after, torch.Tensor) and after is not before and after._version > 0:
                before.detach().copy_(after.detach())
        results = [self.narrowed(want, got) for want, got in zip(results, self.results, strict=True)]
        if out is None:
            return results
        return [x.resize_(y.shape).copy_(y) for x, y in zip(tree_leaves(out), results, strict=True)]

    def narrowed(self, want, got):
        family = [self.dtype]
        with contextlib.suppress(RuntimeError):
            family += [self.dtype.to_real(), self.dtype.to_complex()]
        if not isinstance(want, torch.Tensor) or getattr(got, "dtype", None) not in family:
            return want
        # A truncated fraction or a lost imaginary part is no answer.
        is_whole = not (got.is_floating_point() or got.is_complex())
        if got.is_complex() != want.is_complex() or (
            is_whole and want.is_floating_point() and want.frac().any()
        ):
            return want
        return want.to(got.dtype)


class Judge(judging.Judge):
    def __init__(self, name, dtype):
        super().__init__(name, dtype)
        self.has_kernels = not exceptions.matches(name, exceptions.CUDA_LIBRARIES)
        self.is_owed = self.has_kernels and dtype not in OPTIONAL
        self.original = None

    def owes(self, gradients):
        """Whether an error is a failure."""
        listed = self.entry.supported_backward_dtypes if gradients else self.entry.supported_dtypes
        return self.is_owed and self.dtype in listed("cuda")

    def owes_unsigned(self, call):
        """The CPU also answers some calls with nothing to compute, before it looks at their dtype."""
        tensors = [
            x for x in tree_leaves(call.arguments) if isinstance(x, torch.Tensor) and x.dtype in UNSIGNED
        ]
        computes = tensors and all(min(x.shape, default=0) > 1 for x in tensors)
        return self.has_kernels and computes and self.cpu_error(call) is None

    def differentiates(self):
        return self.entry.supports_autograd and (self.dtype.is_floating_point or self.dtype.is_complex)

    def samples(self):
        """Some entries can make samples only in a dtype that the CPU has, or only without gradients."""
        entry = self.entry
        for source in self.dtype, *wider_dtypes(self.dtype), torch.float32:
            for differentiates in {self.differentiates(): None, False: None}:
                with contextlib.suppress(Exception):
                    found = entry.sample_inputs_func(entry, "cpu", source, differentiates)
                    return [self.recast_sample(sample, source) for sample in found]
        return []

    def recast_sample(self, sample, source):
        if source != self.dtype:
            sample.input, sample.args, sample.kwargs = tree_map_only(
                torch.Tensor,
                lambda x: x.detach().requires_grad_(x.requires_grad),
                recast(forms.arguments_of(sample), source, self.dtype),
            )
        return sample

    def calls(self, sample, layouts):
        """A sample that is refused as it is gets no other layout, but is still tried in place."""
        plain = forms.Call(self.verdict.entry, "plain", self.entry.op, forms.arguments_of(sample))
        if self.outcome(plain)[1] is None:
            yield from forms.calls(self.entry, sample, layouts[:1], self.differentiates(), judging.DEVICE)
        else:
            yield plain
            yield from forms.in_place(self.entry, sample, layouts[0])

    def check_errors(self):
        """The main run has them."""

    def outcome(self, call):
        """The device's outputs, or its error."""
        try:
            results = super().on_device(call)
        except Exception as error:
            with contextlib.suppress(Exception):
                torch.anygpu.synchronize()
            return None, error
        return [value for name, value in results.items() if name.startswith("output")], None

    def on_device(self, call):
        return super().on_device(dataclasses.replace(call, function=self.original))

    def excuses(self, aspect, call, *details):
        # Casts hide the strides and the zeros that the CPU would have given.
        is_widened = isinstance(getattr(call, "function", None), Widened)
        return (is_widened and aspect in ("strides", "zeros")) or super().excuses(aspect, call, *details)

    def references(self, call):
        """Each function and dtype in which the CPU might compute the call."""
        function = exceptions.STAND_INS.get(self.verdict.entry, call.function)
        return [(function, wide) for wide in [self.dtype, *wider_dtypes(self.dtype)]]

    def cpu_error(self, call):
        try:
            call.run(placing.moved(call.arguments, "cpu"))
        except Exception as error:
            return error
        return None

    def check(self, call):
        fallbacks = torch.anygpu.stats()["fallbacks"]
        results, error = self.outcome(call)
        if (error or torch.anygpu.stats()["fallbacks"] > fallbacks) and self.owes_unsigned(call):
            raise Mismatch(f"the CPU has it, and the device gives {error or 'a fallback'!r:.200}")
        if error is not None:
            self.check_refusal(call, error)
        else:
            self.original = call.function
            widened = [
                dataclasses.replace(call, function=Widened(function, self.dtype, wide, results))
                for function, wide in self.references(call)
            ]
            if (judged := next((c for c in [call, *widened] if self.cpu_error(c) is None), None)) is not None:
                super().check(judged)
                if self.verdict.fallback and self.owes(call.differentiates):
                    raise Mismatch(f"CUDA has it, and the device falls back: {self.verdict.fallback}")
                return
            if not call.differentiates:
                raise Mismatch(f"the device answers, and the CPU raises {self.cpu_error(widened[-1])!r:.200}")
        if call.differentiates:
            self.check(dataclasses.replace(call, differentiates=False))

    def check_refusal(self, call, error):
        if re.search(INTERNAL, str(error)):
            if str(self.cpu_error(call)) != str(error):
                raise Mismatch(f"an internal error: {error!r:.200}")
        elif self.owes(call.differentiates):
            # A call that is bad in any dtype may be refused. A cast may also make an in-place call good.
            for function, wide in self.references(call)[: 1 if call.form == "in place" else None]:
                arguments = recast(placing.moved(call.arguments, "cpu"), self.dtype, wide)
                if self.cpu_error(dataclasses.replace(call, function=function, arguments=arguments)) is None:
                    raise Mismatch(f"CUDA has it, and the device raises {error!r:.200}")
        if not call.differentiates and call.form == "plain":
            self.verdict.refusal = str(error)[:200]


def judge(name, dtype, cap, seed):
    return Judge(name, dtype).judge(cap, seed)
