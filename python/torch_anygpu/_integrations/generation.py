"""transformers' `generate` takes its fast way only on CUDA and a few other devices."""

from collections import deque
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torch_anygpu._choice import is_ours
from torch_anygpu._integrations import is_before
from torch_anygpu._patching import Function, around


class _AsIfOnCuda:
    device = SimpleNamespace(type="cuda")

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _has_hooks(model: torch.nn.Module) -> bool:
    """Dynamo misses those that come after its first call, as peft's do for `adapter_names`."""
    everywhere = torch.nn.modules.module
    tables = [everywhere._global_forward_pre_hooks, everywhere._global_forward_hooks]
    tables += [
        table for layer in model.modules() for table in (layer._forward_pre_hooks, layer._forward_hooks)
    ]
    owners = {getattr(hook, "__module__", None) for table in tables for hook in table.values()}
    # These stay for good, but act only in calls that ask for hidden states, and those are compiled apart.
    return bool(owners - {"transformers.utils.output_capturing"})


@around("transformers.generation.utils", "GenerationMixin._valid_auto_compile_criteria")
def _replays_with_a_static_cache(original: Function, model: Any, *arguments: Any, **options: Any) -> Any:
    compiles = is_ours(model.device) and not _has_hooks(model)
    return original(_AsIfOnCuda(model) if compiles else model, *arguments, **options)


@around("transformers.modeling_utils", "PreTrainedModel.get_compiled_call")
def _keeps_no_compiled_call(original: Function, model: Any, *arguments: Any, **options: Any) -> Any:
    """A copy of the model would get it too, and decode with this one's weights. Dynamo keeps the graphs."""
    call = original(model, *arguments, **options)
    if is_ours(model.device):
        vars(model).pop("_compiled_call", None)
    return call


def _stops_a_step_late(original: Function, device: torch.device, *arguments: Any, **options: Any) -> Any:
    """The host then prepares each token's step while the GPU runs the one before."""
    return original(_AsIfOnCuda.device if is_ours(device) else device, *arguments, **options)


def _pins_its_slots(original: Function, check: Any, input_ids: Any, *arguments: Any, **options: Any) -> None:
    """A copy to other memory would wait for the GPU."""
    original(check, input_ids, *arguments, **options)
    if is_ours(input_ids.device):
        check.slots = deque(tree_map_only(torch.Tensor, torch.Tensor.pin_memory, list(check.slots)))


if not is_before("transformers", 5, 26):  # earlier releases wait for each token
    around("transformers.generation.utils", "DeferredStopCheck.is_supported", "device")(_stops_a_step_late)
    around("transformers.generation.utils", "DeferredStopCheck.__init__", "input_ids")(_pins_its_slots)
