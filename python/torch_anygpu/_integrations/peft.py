"""peft loads adapters on any accelerator, even for a model on the CPU."""

from typing import Any

from torch_anygpu._choice import is_preferred
from torch_anygpu._packed import PackedLinear
from torch_anygpu._patching import Function, around


@around("peft.utils.other", "infer_device")
def _device(original: Function) -> str:
    return "anygpu" if is_preferred() else "cpu"


@around("peft.utils.integrations", "dequantize_module_weight", "module")
def _unpack(original: Function, module: Any) -> Any:
    """DoRA takes the norms of the weight's rows."""
    return module.unpacked() if isinstance(module, PackedLinear) else original(module)


@around("peft.tuners.tuners_utils", "check_adapters_to_merge", "module")
def _refuse_merging(original: Function, module: Any, *arguments: Any, **options: Any) -> Any:
    """It would add the adapter to the weight's codes."""
    if isinstance(module.get_base_layer(), PackedLinear):
        raise ValueError(
            "An adapter cannot be merged into a packed weight. Load the model with dequantize=True in its "
            "quantization config, or on the CPU."
        )
    return original(module, *arguments, **options)
