"""Calls with drawn arguments, each given by position or by name, against the same calls in PyTorch."""

import json
import random
import re

import pytest
from declarations import REQUIRED, declared
from twins import compare, on_the_cpu

LEAST_DRAWS, MOST_TRIES = 2, 300
# They are random, are not PyTorch's, or differ from one that is drawn only in their rank.
TESTED_ELSEWHERE = """rand randn rand_like randn_like randint randperm multinomial uniform_ normal_ empty
    empty_like new_empty tensor from_gpu_buffer to_gpu_buffer slice backward allclose requires_grad_ Parameter
    conv3d conv_transpose1d Conv1d Conv3d ConvTranspose1d BatchNorm1d BatchNorm3d init load load_export
    from_image_data"""

# What a parameter is drawn from, unless its callable's entry says otherwise. Every boolean is both.
USUAL = {
    "input": "a",
    "other": "b; row; 1.5",
    "target": "b",
    "dim": "0; -1",
    "dtype": "torch.float16",
    "alpha": "0.5; -2",
    "beta": "0; 0.3",
    "eps": "0.3",
    "value": "2.5",
    "size": "[2, 3]",
    "reduction": "'none'; 'sum'",
    "bias": "false",
    "kernel_size": "2; [3, 2]",
    "stride": "2; [1, 2]",
    "padding": "1; [1, 0]",
    "dilation": "2; [1, 2]",
    "diagonal": "1; -2",
    "gamma": "0.7",
    "momentum": "0.6",
    "optimizer": "make(optim.SGD, [a], 1, 0.9)",
}
ALONG = {"input": "cube", "dim": "1; [0, -1]"}
OWN = {"input": "a.clone()"}
SCATTERED = OWN | {"dim": "1", "index": "labels.view(4, 1)", "src": "b", "reduce": "'add'"}
SLICED = OWN | {"dim": "1; -1", "index": "labels.narrow(0, 0, 3)", "source": "b.narrow(1, 1, 3)"}
PUT = {
    "input": "cube.clone(); cube.transpose(0, 1).clone()",
    "indices": "[labels.narrow(0, 0, 2)]; [labels.narrow(0, 0, 2).view(2, 1), torch.arange(-2, 1)]",
    "values": "row.narrow(0, 0, 5); row.sum()",
}
CLAMPED = OWN | {"min": "-0.5; row", "max": "0.7; b"}
SEQUENCES = {"input": "cube", "kernel_size": "2; [3]", "stride": "2", "padding": "1", "dilation": "2"}
IMAGES = {"input": "images; images.select(0, 1)", "divisor_override": "5"}
RESIZED = {
    "size": "[5, 9]; 4",
    "scale_factor": "1.7; [0.6, 2]",
    "mode": "'nearest-exact'; 'bilinear'; 'bicubic'; 'area'",
}
LABELLED = {"target": "labels", "weight": "row.detach().abs()", "ignore_index": "2", "label_smoothing": "0.2"}
CHANCES = {"target": "b.sigmoid()", "weight": "row.detach()", "pos_weight": "row.detach().abs()"}
DIVERGENT = {"target": "b.softmax(1)", "reduction": "'none'; 'sum'; 'batchmean'"}
ACTIVATED = {"input": "a.mul(4)", "min_val": "-2", "max_val": "3", "negative_slope": "0.2", "alpha": "0.5"}
ACTIVATED |= {"approximate": "'tanh'", "beta": "2", "threshold": "1"}
CHANNELS = {"in_channels": "3", "out_channels": "6", "groups": "3", "output_padding": "1"}
CHANNELS |= {"padding": "1; 'same'; 'valid'", "kernel_size": "2; 3", "stride": "2", "dilation": "2"}
MODES = {"padding_mode": "'reflect'; 'replicate'; 'circular'"}
RECURRENT = {"input_size": "5", "hidden_size": "2", "num_layers": "2", "dropout": "1"}
ATTENDING = {"embed_dim": "6", "num_heads": "2; 3", "dropout": "1", "kdim": "6", "vdim": "6"}
SEQUENCE = "images.select(0, 0).narrow(1, 0, 3)"
HIDDEN = "mask.narrow(0, 0, 3).narrow(1, 0, 3).triu(1)"
DESCENT = {"params": "[a]", "lr": "0.05", "weight_decay": "0.2", "betas": "[0.6, 0.7]", "dampening": "0.4"}

# Names, with what their parameters are drawn from.
# "()" holds a module's inputs, and "!" what is always given.
FUNCTIONS = {
    "add add_ sub sub_": OWN,
    "div div_": OWN | {"rounding_mode": "'trunc'; 'floor'"},
    "round round_": {"input": "a.mul(30)", "decimals": "1; -1"},
    "clamp clamp_ clip": CLAMPED,
    "addcmul addcmul_ addcdiv addcdiv_": OWN | {"tensor1": "b", "tensor2": "row"},
    "nan_to_num": {"input": "odd.detach()", "nan": "3", "posinf": "4", "neginf": "-5"},
    "isclose": {"input": "odd", "other": "odd.mul(1.1); odd.add(0.1)", "rtol": "0.2", "atol": "0.2"},
    "sum mean amax amin std var": ALONG | {"correction": "0; 2"},
    "norm": ALONG | {"input": "cube; cube.to(torch.float16)", "p": "1; 3; 'fro'", "dtype": "torch.float32"},
    "logsumexp": ALONG | {"!": "dim"},
    "all any count_nonzero": {"input": "mask", "dim": "1; [0, -1]; []"},
    "prod cumsum softmax log_softmax argmax argmin sort argsort unbind": {},
    "max min": {"other": "b"},
    "topk": {"k": "2", "sorted": "true"},
    "addmm": {"input": "row", "mat1": "a.t()", "mat2": "b"},
    "baddbmm": {"input": "a.narrow(1, 0, 4)", "batch1": "cube", "batch2": "cube.transpose(1, 2)"},
    "to": {"other": "whole"},
    "flatten": {"input": "images", "start_dim": "1; 2", "end_dim": "2; -2"},
    "squeeze": {"input": "a.view(1, 4, 1, 6)", "dim": "0; [0, 2]; [1]; []"},
    "view reshape": {"size": "[2, -1]; [24]", "shape": "[2, -1]; [24]"},
    "permute flip": {"input": "cube", "dims": "[2, 0, 1]; [-1]; []"},
    "movedim": {"input": "images", "source": "0; [3, 1]", "destination": "-1; [0, 2]"},
    "diagonal": {"input": "cube", "offset": "1; -1", "dim1": "2", "dim2": "0; 1"},
    "diag": {"input": "a; row"},
    "tril triu tril_ triu_": OWN,
    "chunk split": {"chunks": "3", "split_size": "3; [1, 3]", "split_size_or_sections": "3", "tensor": "a"},
    "cat stack": {"tensors": "[a, b]; [a, torch.zeros([0]), b]"},
    "meshgrid": {"tensors": "[row, a.select(1, 0)]", "indexing": "'ij'; 'xy'"},
    "repeat tile": {"repeats": "[2, 1, 3]", "dims": "[2]; [2, 1, 3]"},
    "repeat_interleave": {"repeats": "1; 3"},
    "roll": {"shifts": "-7; [1, 2]; 0", "dims": "1; [1, 0]"},
    "take_along_dim": {"indices": "labels.view(4, 1)", "dim": "1"},
    "scatter scatter_ scatter_add scatter_add_": SCATTERED
    | {"input": "a.detach().clone()", "src": "b.detach()"},
    "index_add index_add_ index_copy index_copy_ index_fill index_fill_": SLICED,
    "index_put index_put_": PUT,
    "zeros ones zeros_like ones_like new_zeros new_ones": {},
    "full full_like new_full": {"fill_value": "2.5"},
    "eye": {"n": "3", "m": "2"},
    "arange linspace": {"start": "-1", "end": "4.5", "step": "2", "steps": "5"},
}
FUNCTIONAL = {
    "relu relu6 silu selu mish hardsigmoid hardswish elu hardtanh leaky_relu gelu softplus glu": ACTIVATED,
    "softmax log_softmax": {},
    "dropout dropout2d": {"input": "images.clone()", "p": "0; 1", "!": "p"},
    "linear": {"weight": "b", "bias": "b.sum(1)"},
    "embedding": {"input": "labels", "weight": "a.t()", "padding_idx": "2; -1"},
    "conv1d": SEQUENCES
    | {"input": "images.select(2, 0)", "weight": "filters.select(2, 0)"}
    | {"bias": "row", "groups": "1", "padding": "1; 'same'"},
    "conv2d": IMAGES
    | {"weight": "filters; filters.narrow(1, 0, 1)", "bias": "row", "groups": "3"}
    | {"padding": "[1, 0]; 'same'; 'valid'"},
    "conv_transpose2d": IMAGES
    | {"weight": "filters.transpose(0, 1); filters.view(3, 2, 3, 6)"}
    | {"bias": "row", "groups": "3", "output_padding": "1"},
    "max_pool1d avg_pool1d": SEQUENCES,
    "max_pool2d avg_pool2d": IMAGES,
    "interpolate": RESIZED | {"input": "images"},
    "pad": {"input": "cube", "pad": "[2, 1]; [0, 3, 2, 1]; [-1, 2]", "mode": MODES["padding_mode"]},
    "layer_norm rms_norm": {"normalized_shape": "[6]", "weight": "row", "bias": "row.cos()"},
    "group_norm": {"input": "a.view(2, 6, 2)", "num_groups": "2", "weight": "row", "bias": "row.cos()"},
    "batch_norm": {"running_mean": "null; row.detach().neg()", "running_var": "null; row.detach().exp()"}
    | {"weight": "row", "bias": "row.cos()"},
    "normalize cosine_similarity": {"p": "1", "eps": "2", "x1": "a", "x2": "b; row"},
    "mse_loss l1_loss smooth_l1_loss huber_loss": {"delta": "0.4"},
    "binary_cross_entropy binary_cross_entropy_with_logits": CHANCES | {"input": "a.sigmoid()"},
    "kl_div": DIVERGENT,
    "nll_loss": LABELLED,
    "cross_entropy": LABELLED | {"target": "labels; b.softmax(1)"},
    "scaled_dot_product_attention": {"query": "images.narrow(2, 0, 4)", "dropout_p": "0; 1", "scale": "0.7"}
    | {
        "key": "images.narrow(2, 1, 6); images.narrow(2, 1, 6).narrow(1, 0, 1)",
        "value": "images.narrow(2, 0, 6)",
    }
    | {"attn_mask": "mask; b"},
}
MODULES = {
    "ReLU ReLU6 SiLU SELU Mish Hardsigmoid Hardswish ELU Hardtanh LeakyReLU GELU Softplus GLU": ACTIVATED
    | {"()": "a.detach().mul(4)"},
    "Softmax LogSoftmax Flatten": {"()": "images", "start_dim": "0; 2", "end_dim": "2"},
    "Dropout Dropout2d": {"()": "images.detach().clone()", "p": "0; 1", "!": "p"},
    "Linear": {"()": "a", "in_features": "6", "out_features": "2"},
    "Embedding": {"()": "labels", "num_embeddings": "6", "embedding_dim": "2", "padding_idx": "2; -1"},
    "Conv2d": CHANNELS | MODES | {"()": "images"},
    "ConvTranspose2d": CHANNELS | {"()": "images", "padding_mode": "'zeros'"},
    "MaxPool1d AvgPool1d": SEQUENCES | {"()": "cube"},
    "MaxPool2d AvgPool2d": IMAGES | {"()": "images"},
    "Upsample": RESIZED | {"()": "images"},
    "LayerNorm RMSNorm": {"()": "images", "normalized_shape": "6; [7, 6]"},
    "GroupNorm": {"()": "images", "num_groups": "1; 3", "num_channels": "3"},
    "BatchNorm2d": {"()": "images", "num_features": "3", "momentum": "0.6; null"},
    "MSELoss L1Loss SmoothL1Loss HuberLoss": {"()": "a, b", "delta": "0.4"},
    "BCELoss BCEWithLogitsLoss": CHANCES | {"()": "a.sigmoid(), b.sigmoid()"},
    "KLDivLoss": DIVERGENT | {"()": "a, b.softmax(1)"},
    "NLLLoss CrossEntropyLoss": LABELLED | {"()": "a, labels"},
    "LSTM GRU": RECURRENT | {"()": "cube; cube.select(0, 0)"},
    "LSTMCell GRUCell": RECURRENT | {"()": "cube.select(0, 0)"},
    "MultiheadAttention": ATTENDING | {"()": f"{SEQUENCE}, {SEQUENCE}.cos(), {SEQUENCE}.sin(); a, b, b"},
    "TransformerEncoderLayer": {"d_model": "6", "nhead": "2", "dim_feedforward": "4", "dropout": "0"}
    | {"activation": "'gelu'; F.silu", "layer_norm_eps": "0.3", "!": "dropout dim_feedforward"}
    | {"()": f"{SEQUENCE}; {SEQUENCE}, {HIDDEN}, {HIDDEN}"},
}
FORWARDS = {
    "MultiheadAttention": dict.fromkeys(["query", "key", "value"], f"{SEQUENCE}; {SEQUENCE}.cos()")
    | {"key_padding_mask": HIDDEN, "attn_mask": "torch.ones([3, 3]).bool().triu(1)", "()": "6, 2"},
}
OPTIMIZERS = {"SGD Adam AdamW RMSprop": DESCENT | {"alpha": "0.8"}}
SCHEDULERS = {
    "StepLR MultiStepLR ExponentialLR": {"step_size": "3", "milestones": "[2, 2, 7]"},
    "ConstantLR LinearLR": {"factor": "0.2", "start_factor": "0.2", "end_factor": "0.7", "total_iters": "8"},
    "CosineAnnealingLR CosineAnnealingWarmRestarts": {
        "T_max": "4",
        "T_0": "3",
        "T_mult": "2",
        "eta_min": "0.1",
    },
    "OneCycleLR": {"max_lr": "2; [3]", "total_steps": "13", "epochs": "4", "steps_per_epoch": "5"}
    | {"pct_start": "0.5", "anneal_strategy": "'linear'", "base_momentum": "0.5", "max_momentum": "[0.9]"}
    | {"div_factor": "3", "final_div_factor": "7"},
}
PLATEAU = {
    "ReduceLROnPlateau": {"mode": "'max'", "factor": "0.5", "patience": "0; 1", "threshold": "0.4"}
    | {"threshold_mode": "'abs'", "cooldown": "2", "min_lr": "0.2; [0.3]", "!": "patience"},
}


def spelled(parameters, chosen, generator):
    """Some of the first arguments go by position, with defaults in the gaps, and the others by name."""
    last = max(
        (i for i, one in enumerate(parameters) if one.is_positional and one.name in chosen), default=-1
    )
    leading = parameters[: generator.randint(0, last + 1)]
    words = [chosen.get(one.name) or json.dumps(one.default) for one in leading]
    if leading and leading[-1].takes_rest and words[-1] != "[]" and generator.random() < 0.5:
        words[-1] = words[-1].removeprefix("[").removesuffix("]")
    named = [f"'{one.name}': {chosen[one.name]}" for one in parameters[len(leading) :] if one.name in chosen]
    return ", ".join(words + [f"{{{', '.join(named)}}}"] * bool(named))


def drawn(path, overloads, choices, template, generator):
    """Calls that PyTorch accepts, until each honoured parameter has been given."""
    for parameters in overloads:
        options = {
            one.name: (USUAL | choices).get(one.name, "true; false").split("; ")
            for one in parameters
            if one.is_honoured
        }
        options |= {name: values.split("; ") for name, values in choices.items() if name == "()"}
        needed = {one.name for one in parameters if one.default is REQUIRED} | {
            "()",
            *choices.get("!", "").split(),
        }
        sources, unseen = [], set(options)
        for _ in range(MOST_TRIES):
            chosen = {
                name: generator.choice(values)
                for name, values in options.items()
                if name in needed or generator.random() < 0.5
            }
            if len(sources) >= LEAST_DRAWS and unseen.isdisjoint(chosen):
                continue
            is_method = "torch.Tensor." in path
            source = template.format(
                path=f"{chosen['input']}.{path.rsplit('.')[-1]}" if is_method else path,
                given=spelled(parameters[is_method:], chosen, generator),
                inputs=chosen.get("()"),
            )
            try:
                on_the_cpu(source)
            except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
                continue
            sources.append(source)
            unseen -= set(chosen)
        assert unseen <= {"decoupled_weight_decay"}, f"{path} was never given {unseen}"
        yield from sources


GROUPS = {
    "functions": (FUNCTIONS, ["torch.{}", "torch.Tensor.{}"], "{path}({given})"),
    "functional": (FUNCTIONAL, ["torch.nn.functional.{}"], "{path}({given})"),
    "modules": (MODULES, ["torch.nn.{}"], "through(make({path}, {given}), {inputs})"),
    "forwards": (
        FORWARDS,
        ["torch.nn.{}.forward"],
        "through(make(nn.MultiheadAttention, {inputs}), {given})",
    ),
    "optimizers": (OPTIMIZERS, ["torch.optim.{}"], "descend(make({path}, {given}))"),
    "schedulers": (SCHEDULERS, ["torch.optim.lr_scheduler.{}"], "rates(make({path}, {given}))"),
    "plateau": (
        PLATEAU,
        ["torch.optim.lr_scheduler.{}"],
        "rates(make({path}, {given}), [3, 2, 2.5, 4, 1.9, 5, 1])",
    ),
}


@pytest.fixture(scope="module")
def declarations(project):
    return declared(project)


@pytest.mark.parametrize("group", GROUPS)
def test_drawn_calls_give_pytorchs_results(project, declarations, group):
    table, spaces, template = GROUPS[group]
    sources = []
    for names, choices in table.items():
        for name in names.split():
            paths = [path for space in spaces if (path := space.format(name)) in declarations]
            generator = random.Random(name)
            path = generator.choice(paths)
            sources += drawn(path, declarations[path], choices, template, generator)
    compare(project, sources)


def test_every_function_and_class_with_an_optional_parameter_is_drawn(declarations):
    names = {name for table, _, _ in GROUPS.values() for names in table for name in names.split()}
    optional = {
        path.rsplit(".")[-1]
        for path, overloads in declarations.items()
        if re.fullmatch(r"torch(\.Tensor|\.nn|\.nn\.functional|\.optim|\.optim\.lr_scheduler)?\.\w+", path)
        and any(one.is_honoured and one.default is not REQUIRED for each in overloads for one in each)
    }
    assert optional - names == set(TESTED_ELSEWHERE.split())
