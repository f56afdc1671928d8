"""Intercepts operators below autograd, so that backward's are seen too."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .. import ParityError
from . import report, unspecified
from .call import Call, on_host
from .judging import Judge, NoReference
from .reference import is_one_of, is_random


def _device_of(call: Call) -> torch.device | None:
    devices = [*(x.device for x in call.tensors()), call.given.get("device")]
    return next((d for d in devices if d is not None and d.type not in ("cpu", "meta")), None)


def _is_plain(x: Tensor) -> bool:
    is_special = x.is_nested or x.is_quantized or x.is_meta or x._is_zerotensor()
    return (
        x.layout == torch.strided
        and not is_special
        and not torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python)
    )


class _Verifier(TorchDispatchMode):
    def __init__(self, collect: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._collect, self._thread = collect, threading.get_ident()
        self._large_scripts: dict[str, str] = {}
        self.errors: list[ParityError] = []
        self.unchecked: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        names = (argument.name for argument in func._schema.arguments)
        call = Call(func, dict(zip(names, args, strict=False)) | kwargs)
        device = _device_of(call)
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if device is None or is_view or is_random(call) or is_one_of(call, unspecified.NOTHING_TO_COMPARE):
            return func(*args, **kwargs)
        # Other libraries' operators may have side effects.
        if (
            func.namespace != "aten"
            or is_one_of(call, unspecified.NOT_COMPARABLE)
            or not all(map(_is_plain, call.tensors()))
        ):
            self.unchecked.add(str(func))
            return func(*args, **kwargs)
        before, homes = call.mirrored(), [x.device for x in call.tensors()]
        returned = func(*args, **kwargs)
        torch.get_device_module(device).synchronize()  # a copy to the host need not block
        results = {name: x for name, x in call.results(returned).items() if _is_plain(x)}
        try:
            found = Judge(before, device).disagreement(on_host(results))
        except NoReference:
            self.unchecked.add(str(func))
            return returned
        if found:
            script = self._script(before, homes, device)
            self.errors.append(report.error_for(before, found, report.users_line(self._thread), script))
            if not self._collect:
                raise self.errors[-1]
        return returned

    def _script(self, call: Call, homes: list[torch.device], device: torch.device) -> str:
        """An operator's operands are saved once, so that collecting does not fill the disk."""
        script = self._large_scripts.get(call.name) or report.script_for(call, homes, device)
        if "torch.load" in script:
            self._large_scripts[call.name] = script
        return script


@contextlib.contextmanager
def verifying(collect: bool) -> Iterator[list[ParityError]]:
    with _Verifier(collect) as verifier:
        yield verifier.errors
    if verifier.unchecked:
        warnings.warn(
            f"verify() has no CPU result to check these against: {', '.join(sorted(verifier.unchecked))}",
            stacklevel=3,
        )
