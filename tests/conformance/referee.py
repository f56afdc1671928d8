"""A second look at elements that differ from the CPU's, by the rules in `exceptions`."""

import contextlib
import dataclasses
import functools

import torch
from torch.testing._internal.common_utils import set_default_dtype
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves

from conformance import comparing, placing
from conformance.exceptions import REFEREE_DISTURBANCES, REFEREE_FACTOR


class Referee:
    def __init__(self, entry, call):
        self.entry, self.call = entry, call
        self.is_pointwise = isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo)

    def run_all(self, changes, generator=None):
        runs = []
        for change in changes:
            with contextlib.suppress(Exception):
                runs.append(self.call.run(change(placing.moved(self.call.arguments, "cpu")), generator))
        return runs

    @functools.cached_property
    def in_other_layouts(self):
        return self.run_all(functools.partial(placing.laid_out, layout=layout) for layout in placing.LAYOUTS)

    @functools.cached_property
    def in_double(self):
        with set_default_dtype(torch.float64):
            return self.run_all([placing.widened])

    @functools.cached_property
    def disturbed(self):
        generator = torch.Generator().manual_seed(0)
        return self.run_all([lambda x: placing.disturbed(x, generator)] * REFEREE_DISTURBANCES, generator)

    @functools.cached_property
    def errors_nearby(self):
        """The CPU's own errors, far enough away for every rounding to change."""
        generator, errors = torch.Generator().manual_seed(0), []
        for _ in range(REFEREE_DISTURBANCES):
            moved = placing.disturbed(self.call.arguments, generator, 64)
            nearby = Referee(self.entry, dataclasses.replace(self.call, arguments=moved))
            for own, exact in zip(nearby.run_all([lambda x: x]), nearby.in_double, strict=False):
                names = [
                    name
                    for name in own
                    if comparing.is_inexact(own[name]) and own[name].shape == exact[name].shape
                ]
                errors.append({name: (own[name] - exact[name]).abs() for name in names})
        return errors

    def still_wrong(self, name, got, want, wrong, signs):
        def named(runs):
            found = (run.get(name) for run in runs)
            return [x.detach() for x in found if isinstance(x, torch.Tensor) and x.shape == want.shape]

        for other in named(self.in_other_layouts):
            wrong = wrong & comparing.differs(got, other, signs)
        if not comparing.is_inexact(want) or not wrong.any():
            return wrong
        exact = comparing.as_wide([*named(self.in_double), want][0])
        # A pointwise result has no order of summation to excuse it, however ill-conditioned it is.
        errors = [(comparing.as_wide(want) - exact).abs()]
        if not self.is_pointwise or name.startswith("gradient"):
            errors += [(comparing.as_wide(other) - exact).abs() for other in named(self.disturbed)]
            errors += [error.double() for error in named(self.errors_nearby)]
        slack = REFEREE_FACTOR * torch.stack(errors).nan_to_num(0, 0, 0).amax(0)
        if not self.is_pointwise and not any(map(comparing.is_inexact, tree_leaves(self.call.arguments[0]))):
            slack = slack.max()  # integers cannot be disturbed
        apart = comparing.far_apart(got, exact.to(want.dtype), want.dtype, slack)
        return wrong & (apart | comparing.zeros_differ(got, want) if signs else apart)
