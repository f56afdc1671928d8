"""sentence-transformers chooses among the devices that it lists."""

import os

import torch

from torch_anygpu._choice import is_preferred
from torch_anygpu._patching import Function, around


@around("sentence_transformers.util.environment", "get_device_name")
def _device(original: Function) -> str:
    if not is_preferred():
        return str(original())
    return f"anygpu:{int(os.environ.get('LOCAL_RANK', 0)) % torch.accelerator.device_count()}"
