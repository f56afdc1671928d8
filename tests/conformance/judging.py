"""The verdict on one entry of the database in one dtype."""

import contextlib
import dataclasses
import functools
import os
import random
import re

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves

from conformance import comparing, exceptions, forms, placing
from conformance.comparing import Mismatch
from conformance.referee import Referee

DEVICE = "anygpu"
ENTRIES = {
    entry.full_name: entry
    for entry in database.op_db
    if not exceptions.matches(entry.full_name, exceptions.NOT_RUN)
}

# The database reseeds around each random operator, which would make every draw the same.
database.wrapper_set_seed = lambda function, *arguments, **keywords: function(*arguments, **keywords)


@dataclasses.dataclass
class Verdict:
    entry: str
    dtype: str
    samples: int = 0
    refereed: bool = False
    excused: list = dataclasses.field(default_factory=list)
    fallback: str = ""
    refusal: str = ""
    failures: list = dataclasses.field(default_factory=list)

    @property
    def status(self):
        found = {
            "wrong": self.failures,
            "refused": self.refusal,
            "fallback": self.fallback,
            "excepted": self.excused,
            "refereed": self.refereed,
        }
        return next((status for status, holds in found.items() if holds), "pass")


@contextlib.contextmanager
def strictness(value):
    """`mock.patch.dict` rewrites the whole environment, which takes longer than most samples."""
    before = os.environ.get("ANYGPU_STRICT", "0")
    os.environ["ANYGPU_STRICT"] = value
    try:
        yield
    finally:
        os.environ["ANYGPU_STRICT"] = before


def on_host(results):
    def fetch(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().cpu() if value.layout == torch.strided else value.detach().cpu().to_dense()

    return {name: fetch(value) for name, value in results.items()}


def describe(arguments):
    def brief(value):
        if not isinstance(value, torch.Tensor):
            return repr(value)
        layout = value.stride() if value.layout == torch.strided else value.layout
        return f"{str(value.dtype)[6:]}{list(value.shape)}{layout}"

    first, rest, keywords = arguments
    positional = map(brief, tree_leaves((first, rest)))
    return ", ".join([*positional, *(f"{name}={brief(value)}" for name, value in keywords.items())])[:400]


class Judge:
    def __init__(self, name, dtype):
        self.entry, self.dtype = ENTRIES[name], dtype
        self.verdict = Verdict(name, str(dtype).removeprefix("torch."))
        self.exceptions = exceptions.of(name, dtype)

    def judge(self, cap, seed):
        picker = random.Random(f"{seed} {self.verdict.entry} {self.dtype}")
        for reseed in torch.manual_seed, random.seed, np.random.seed:
            reseed(picker.getrandbits(32))
        samples = [sample for sample in self.samples() if not self.excuses("sample", sample)]
        if cap is not None and len(samples) > cap:
            samples = picker.sample(samples, cap)
        self.verdict.samples = len(samples)
        for i, sample in enumerate(samples):
            layouts = placing.LAYOUTS[i % 3 :] + placing.LAYOUTS[: i % 3]
            for call in self.calls(sample, layouts[: 1 if len(samples) > 2 else 3]):
                self.attempt(self.check, call)
        self.check_errors()
        return self.verdict

    def differentiates(self):
        return (
            self.entry.supports_autograd
            and (self.dtype.is_floating_point or self.dtype.is_complex)
            and self.dtype in self.entry.supported_backward_dtypes("cpu")
        )

    def samples(self):
        return forms.samples(self.entry, self.dtype, self.differentiates())

    def calls(self, sample, layouts):
        return forms.calls(self.entry, sample, layouts, self.differentiates())

    def check_errors(self):
        entry = self.entry
        if self.dtype == next(d for d in [torch.float32, *DTYPES] if d in entry.supported_dtypes("cpu")):
            for error in entry.error_inputs_func(entry, "cpu") if entry.error_inputs_func else []:
                call = forms.Call(entry.full_name, "error", entry.op, forms.arguments_of(error.sample_input))
                self.attempt(functools.partial(self.check_error, pattern=error.error_regex), call)

    def attempt(self, check, call):
        if len(self.verdict.failures) >= 3:
            return
        try:
            check(call)
        except NotImplementedError as error:
            self.verdict.refusal = str(error)[:200]
        except Exception as error:
            kind = "" if isinstance(error, Mismatch) else f"{type(error).__name__}: "
            self.verdict.failures.append(f"{call.form}({describe(call.arguments)}): {kind}{str(error)[:300]}")

    def excuses(self, aspect, call, *details):
        for exception in self.exceptions:
            if exception.aspect == aspect and exception.covers(call, *details):
                self.verdict.excused = sorted({*self.verdict.excused, exception.reason})
                return True
        return False

    def on_device(self, call):
        def run():
            arguments = exceptions.with_host_arguments(self.verdict.entry, call.arguments, DEVICE)
            before = torch.anygpu.stats()
            results = call.run(arguments)
            reads, size = (torch.anygpu.stats()[key] - before[key] for key in ("reads", "bytes_read"))
            torch.anygpu.synchronize()
            if (size > 16 * reads or reads > 64) and not self.excuses("reads", call):
                self.verdict.fallback = self.verdict.fallback or "reads a tensor's elements on the host"
            return results

        try:
            with strictness("1"):
                return run()
        except NotImplementedError as error:
            if "ANYGPU_STRICT" not in str(error):
                raise
            self.verdict.fallback = re.search(r"aten::\S+", str(error))[0]
        with strictness("0"):
            return run()

    def check_error(self, call, pattern):
        try:
            call.run(placing.moved(call.arguments, "cpu"))
            return
        except Exception as error:
            expected = error
        try:
            self.on_device(call)
        except Exception as error:
            same = type(error) is type(expected) and (
                str(error) == str(expected) or re.search(pattern, str(error))
            )
            if same or self.excuses("error", call, error):
                return
            raise Mismatch(f"the CPU raises {expected!r:.120}, and the device {error!r:.120}") from None
        if not self.excuses("error", call, None):
            raise Mismatch(f"the CPU raises {expected!r:.200}, and the device nothing")

    def check(self, call):
        state = torch.get_rng_state()
        try:
            expected = call.run(placing.moved(call.arguments, "cpu"))
        except Exception:
            # The CPU may lack only the gradient.
            return (
                self.check(dataclasses.replace(call, differentiates=False)) if call.differentiates else None
            )
        is_random = not torch.equal(state, torch.get_rng_state())
        actual = self.on_device(call)
        self.check_metadata(call, actual, expected)
        self.check_surroundings(call, actual, expected)
        actual, expected = on_host(actual), on_host(expected)
        if is_random:
            return self.check_draws(call, actual, expected)
        if exceptions.matches(self.verdict.entry, exceptions.UNINITIALISED):
            return None
        referee = Referee(self.entry, call)
        for name, want in expected.items():
            try:
                self.check_values(call, name, actual[name], want, referee)
            except Mismatch:
                if not self.excuses("values", call, name, actual, expected):
                    raise
        return None

    def check_metadata(self, call, actual, expected):
        if actual.keys() != expected.keys():
            raise Mismatch(f"the device gives {list(actual)}, and the CPU {list(expected)}")
        for name, want in expected.items():
            got = actual[name]
            if not isinstance(want, torch.Tensor):
                continue
            if not isinstance(got, torch.Tensor) or (got.dtype, got.shape) != (want.dtype, want.shape):
                raise Mismatch(f"{name} is {describe((got, (), {}))}, not {describe((want, (), {}))}")
            if (
                name.startswith("output")
                and comparing.significant_strides(got) != comparing.significant_strides(want)
                and not self.excuses("strides", call)
            ):
                raise Mismatch(f"{name} has strides {got.stride()}, and {want.stride()} on the CPU")

    def check_surroundings(self, call, actual, expected):
        """Around each argument, the storage stays as it was or changes as on the CPU."""
        tensors = [x for x in tree_leaves(call.arguments) if isinstance(x, torch.Tensor)]
        for i, before in enumerate(tensors):
            name = f"argument {i}"
            if name not in actual or before.layout != torch.strided or before.shape != actual[name].shape:
                continue
            if before.untyped_storage().nbytes() == before.nbytes:
                continue
            got = placing.surroundings(actual[name])
            if not any(torch.equal(got, placing.surroundings(x)) for x in (before, expected[name])):
                raise Mismatch(f"the storage around {name} has changed")

    def check_values(self, call, name, got, want, referee):
        if not isinstance(want, torch.Tensor):
            try:
                return torch.testing.assert_close(got, want, equal_nan=True) if got != want else None
            except (AssertionError, TypeError):
                raise Mismatch(f"{name} is {got!r}, and {want!r} on the CPU") from None
        if comparing.same_bits(got, want):
            return None
        signs = not name.startswith("gradient")
        wrong = comparing.differs(got, want, signs)
        if not wrong.any():
            return None
        wrong = referee.still_wrong(name, got, want, wrong, signs)
        if not wrong.any():
            self.verdict.refereed = True
            return None
        beyond_signs = referee.still_wrong(
            name, got, want, wrong & comparing.differs(got, want, False), False
        )
        if beyond_signs.any() or not self.excuses("zeros", call):
            comparing.complain(name, beyond_signs if beyond_signs.any() else wrong, got, want)
        return None

    def check_draws(self, call, actual, expected):
        names = [name for name, value in expected.items() if isinstance(value, torch.Tensor)]
        most = max(exceptions.draws_in(self.verdict.entry, expected[names[0]]), 1)
        runs = [(actual, expected)]
        while len(runs) < min(3000 / most, 30 if call.form == "plain" else 3):
            runs.append(
                (on_host(self.on_device(call)), on_host(call.run(placing.moved(call.arguments, "cpu"))))
            )
        for name in names:
            got, want = (torch.stack([run[side][name] for run in runs]) for side in (0, 1))
            comparing.check_same_distribution(name, got, want, min(len(runs) * most, want.numel()))


DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
]


def is_tried(entry, dtype):
    return dtype in DTYPES and dtype in entry.supported_dtypes("cpu")


def judge(name, dtype, cap, seed):
    return Judge(name, dtype).judge(cap, seed)
