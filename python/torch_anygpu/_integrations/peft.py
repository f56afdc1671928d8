"""peft loads adapters on any accelerator, even for a model on the CPU."""

from torch_anygpu._choice import is_preferred
from torch_anygpu._patching import Function, around


@around("peft.utils.other", "infer_device")
def _device(original: Function) -> str:
    return "anygpu" if is_preferred() else "cpu"
