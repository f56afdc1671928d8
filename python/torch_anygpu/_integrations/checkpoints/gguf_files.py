"""Takes the tensors that can stay packed out of a GGUF file, for the architectures of the older loader."""

import re
from typing import Any

import gguf
import numpy as np
import torch

from torch_anygpu._integrations.checkpoints.gguf_layers import Blocks, replace_layers

_EXPERTS = re.compile(r"(blk\.\d+\.ffn_(gate|up|down)_exps)\.weight")


def take_blocks(reader: Any, model: Any, processor: Any, names: dict[str, str]) -> dict[str, torch.Tensor]:
    """Give `model` packed layers, and return their weights. `names` maps the file's names to the model's."""
    sources: dict[str, list[Any]] = {}
    orders: dict[str, Any] = {}
    for tensor in sorted(reader.tensors, key=lambda one: one.name):  # so a gate comes before its "up"
        experts = _EXPERTS.fullmatch(tensor.name)
        if experts and hasattr(processor, "_set_moe_expert_tensor") and experts[1] in names:
            name = names[experts[1]]
            orders[name] = slice(None)
        elif tensor.name in names and tensor.data.ndim == 2 and tensor.data.dtype == np.uint8:
            name = names[tensor.name]
            orders[name] = _order_of_rows(tensor, processor, model.get_submodule(name.rpartition(".")[0]))
        else:
            continue
        sources.setdefault(name, []).append(tensor)

    plan = {}
    for name, tensors in sources.items():
        kind, *others = {tensor.tensor_type for tensor in tensors}
        blocks = Blocks(kind.name, *gguf.GGML_QUANT_SIZES[kind])
        if blocks.elements > 1 and not others and orders[name] is not None:
            plan[name] = blocks
    # A layer that is tied to another keeps its own weight if the file has one.
    in_file = {names.get(tensor.name) for tensor in reader.tensors}
    for target, source in model.all_tied_weights_keys.items():
        if target in in_file and target not in plan:
            plan.pop(source, None)

    kept = [name for name in replace_layers(model, plan) if name in sources]
    gone = {tensor.name for name in kept for tensor in sources[name]}
    reader.tensors[:] = [tensor for tensor in reader.tensors if tensor.name not in gone]
    return {
        name: torch.from_numpy(np.concatenate([tensor.data for tensor in sources[name]], -2)[orders[name]])
        for name in kept
    }


def _order_of_rows(tensor: Any, processor: Any, layer: Any) -> Any:
    """How the architecture's processor moves a matrix's rows, as Llama's does. None if it does more."""
    depth, rows = map(int, tensor.shape)

    def processed(probe: Any) -> Any:
        aside: dict[str, Any] = {}  # where GPT-2's puts its output layer
        result = processor.process(weights=probe, name=tensor.name, parsed_parameters={"tensors": aside})
        matrix = aside.popitem()[1].numpy() if aside else result.weights
        return matrix.T if type(layer).__name__ == "Conv1D" else matrix  # which keeps the transpose

    of_rows, of_columns = np.broadcast_arrays(*np.indices((rows, depth), np.int32, sparse=True))
    moved = processed(of_rows)
    if moved is of_rows:
        return slice(None)
    if moved.shape != (rows, depth) or not np.array_equal(processed(of_columns), of_columns):
        return None
    order = moved[:, 0].copy()
    is_permutation = np.array_equal(np.sort(order), np.arange(rows)) and (moved == order[:, None]).all()
    return order if is_permutation else None
