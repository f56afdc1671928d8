"""A second look at elements that differ from the CPU's, by the rules in `exceptions`."""

import torch
from torch.testing._internal.common_utils import set_default_dtype
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves

from conformance import comparing, placing
from conformance.exceptions import REFEREE_DISTURBANCES, REFEREE_FACTOR


class Referee:
    """It makes each further run on the CPU only while some element is still in doubt."""

    def __init__(self, entry, call):
        self.call, self.runs = call, {}
        self.is_pointwise = isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo)

    def run(self, layout=None, seed=None, reach=1, in_double=False):
        """The results, or none if the CPU refuses the changed sample."""
        key = layout, seed, reach, in_double
        if key not in self.runs:
            generator = None if seed is None else torch.Generator().manual_seed(seed)
            arguments = placing.moved(self.call.arguments, "cpu")
            try:
                arguments = placing.laid_out(arguments, layout) if layout else arguments
                arguments = placing.disturbed(arguments, generator, reach) if generator else arguments
                with set_default_dtype(torch.float64 if in_double else torch.float32):
                    arguments = placing.widened(arguments) if in_double else arguments
                    self.runs[key] = self.call.run(arguments, generator if reach == 1 else None)
            except Exception:
                self.runs[key] = {}
        return self.runs[key]

    def still_wrong(self, name, got, want, wrong, signs):
        def result(**changes):
            found = self.run(**changes).get(name)
            return found.detach() if isinstance(found, torch.Tensor) and found.shape == want.shape else None

        def errors():
            yield comparing.as_wide(want) - exact
            for seed in range(REFEREE_DISTURBANCES * (not self.is_pointwise or name.startswith("gradient"))):
                if (near := result(seed=seed)) is not None:
                    wrong.logical_and_(want.isfinite() | comparing.differs(got, near, False))
                    yield comparing.as_wide(near) - exact
                # Far enough away for every rounding to change.
                own, wide = (result(seed=seed, reach=64, in_double=double) for double in (False, True))
                if own is not None and wide is not None:
                    yield comparing.as_wide(own) - wide

        wrong = wrong.clone()
        if comparing.is_inexact(want):
            exact = result(in_double=True)
            exact, slack = comparing.as_wide(want if exact is None else exact), torch.zeros(())
            undisturbable = not any(map(comparing.is_inexact, tree_leaves(self.call.arguments[0])))
            for error in errors():
                error = REFEREE_FACTOR * error.abs().nan_to_num(0, 0, 0)
                slack = torch.maximum(
                    slack, error.max() if undisturbable and not self.is_pointwise else error
                )
                apart = comparing.far_apart(got, exact.to(want.dtype), want.dtype, slack)
                wrong &= apart | comparing.zeros_differ(got, want) if signs else apart
                if not wrong.any():
                    return wrong
        for layout in placing.LAYOUTS:
            if wrong.any() and (other := result(layout=layout)) is not None:
                wrong &= comparing.differs(got, other, signs)
        return wrong
