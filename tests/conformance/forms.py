"""The ways in which a sample is run."""

import dataclasses
from collections.abc import Callable

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from conformance import exceptions, invariants, placing
from conformance.comparing import is_inexact


@dataclasses.dataclass
class Call:
    entry: str
    form: str
    function: Callable
    arguments: tuple  # the input, the other positional arguments, and the keywords
    differentiates: bool = False

    def run(self, arguments, generator=None):
        """Named results. With a generator, the output gradients are disturbed by `placing.disturbed`."""
        first, rest, keywords = arguments
        outputs = tree_leaves(self.function(first, *rest, **keywords))
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        if invariants.has_free_factors(self.entry):
            outputs, tensors = invariants.of(self.entry, outputs), [first]
        results = {f"output {i}": output for i, output in enumerate(outputs)}
        leaves = [x for x in tensors if x.requires_grad]
        heads = [x for x in outputs if is_inexact(x) and x.requires_grad and x.layout == torch.strided]
        if self.differentiates and leaves and heads:
            weights = [self.weights(head, generator).to(head.device) for head in heads]
            gradients = torch.autograd.grad(heads, leaves, weights, allow_unused=True)
            results |= {f"gradient {i}": gradient for i, gradient in enumerate(gradients)}
        return results | {f"argument {i}": x for i, x in enumerate(tensors) if not x.is_meta}

    def weights(self, head, generator):
        steps = torch.arange(head.numel()).view(head.shape)
        weights = (steps * 5 % 7 - 2.5) / 2 + ((steps % 3 + 0.5) * 0.5j if head.is_complex() else 0)
        return placing.disturbed(weights.to(head.dtype), generator) if generator else weights.to(head.dtype)


def samples(entry, dtype, differentiates):
    """The reference inputs include the sample inputs."""
    generate = entry.reference_inputs_func or entry.sample_inputs_func
    try:
        return list(generate(entry, "cpu", dtype, differentiates))
    except (ValueError, RuntimeError):
        # Some reference inputs would ask for gradients of integers.
        return [
            *entry.sample_inputs_func(entry, "cpu", dtype, differentiates),
            *generate(entry, "cpu", dtype, False),
        ]


def arguments_of(sample):
    return sample.input, sample.args, sample.kwargs


def detached(arguments):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)


def calls(entry, sample, layouts, differentiates, device="cpu"):
    """A sample as it is, as each of `layouts`, with `out=` like the results on `device`, and in place."""
    arguments = arguments_of(sample)
    yield Call(entry.full_name, "plain", entry.op, arguments, differentiates)
    for layout in layouts:
        yield Call(
            entry.full_name, layout.__name__, entry.op, placing.laid_out(arguments, layout), differentiates
        )
    first, rest, keywords = detached(arguments)
    if entry.supports_out and exceptions.can_take_out(entry, arguments):
        out = _outputs_like(entry, (first, rest, keywords), layouts[0], device)
        if out is not None:
            function = exceptions.with_sound_out(entry, layouts[0])
            yield Call(entry.full_name, "out", function, (first, rest, keywords | {"out": out}))
    yield from in_place(entry, sample, layouts[0])


def in_place(entry, sample, layout):
    first, rest, keywords = detached(arguments_of(sample))
    if entry.inplace_variant and isinstance(first, torch.Tensor) and not sample.broadcasts_input:
        arguments = placing.laid_out(first, layout), rest, keywords
        yield Call(entry.full_name, "in place", entry.inplace_variant, arguments)


def _outputs_like(entry, arguments, layout, device):
    """Offset outputs start empty instead, so that resizing is tried too."""
    first, rest, keywords = exceptions.with_host_arguments(entry.full_name, arguments, device)
    try:
        result = entry.op(first, *rest, **keywords)
    except Exception:
        return None
    outputs = tree_leaves(result)
    if not all(isinstance(x, torch.Tensor) and x.layout == torch.strided for x in outputs):
        return None
    outputs = tuple(x.new_empty(0, device="cpu") if layout is placing.offset else layout(x) for x in outputs)
    return outputs[0] if isinstance(result, torch.Tensor) else outputs
