"""What is known of the operators in a graph from Dynamo. Any other may change a tensor or a mode."""

from enum import Enum, auto

import torch
from torch.fx import Node


class Kind(Enum):
    CHEAP = auto()  # pointwise, or a reduction
    CHEAP_BY_RESULT = auto()  # the same, but its derivative reads its result
    CONVERSION = auto()  # cheap, but it may return its input
    RESHAPE = auto()  # cheap, and usually a view
    FRESH = auto()  # never recomputed; it changes nothing, and its result is new memory
    PRODUCT = auto()  # the same, and autocast lowers all its arguments
    ALIAS = auto()  # never recomputed; it changes nothing, but its result may be its input's memory


_WITH_INPLACE = "relu relu6 leaky_relu elu selu celu silu mish hardtanh hardswish hardsigmoid"
_NAMES = {
    Kind.CHEAP: (
        "add sub rsub mul multiply div divide truediv true_divide neg abs sign square pow addcmul addcdiv "
        "log log2 log1p sin cos sinh cosh atan erf erfc clamp clip clamp_min clamp_max maximum minimum where "
        "masked_fill eq ne lt le gt ge and_ or_ invert logical_and logical_or logical_not clone lerp "
        "gelu softplus softsign log_sigmoid sum mean var cross_entropy nll_loss rms_norm normalize "
        "relu6 leaky_relu elu selu celu silu mish hardtanh hardswish hardsigmoid layer_norm group_norm"
    ),
    Kind.CHEAP_BY_RESULT: (
        "exp exp2 expm1 sqrt rsqrt reciprocal tanh sigmoid relu softmax log_softmax amax amin "
        "std norm vector_norm linalg_vector_norm logsumexp"
    ),
    Kind.CONVERSION: "to type type_as float half bfloat16 double contiguous",
    Kind.RESHAPE: (
        "view view_as reshape flatten unflatten unsqueeze squeeze transpose permute expand expand_as"
    ),
    Kind.PRODUCT: "linear matmul mm bmm addmm baddbmm conv1d conv2d conv3d",
    Kind.FRESH: (
        "scaled_dot_product_attention cat stack pad arange zeros ones full zeros_like "
        "ones_like floordiv mod size dim numel item"
    ),
    Kind.ALIAS: "getitem chunk split unbind narrow select t detach dropout einsum",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_MAY_BE_IN_PLACE = {*_WITH_INPLACE.split(), "dropout"}
_MODULES = {
    "_operator",
    "torch",
    "torch.functional",
    "torch.nn.functional",
    "torch._C._nn",
    "torch._C._linalg",
}


def kind_of(node: Node) -> Kind | None:
    if node.op == "call_method":
        name = str(node.target)
    elif node.op == "call_function" and _is_of_torch(node.target):
        name = getattr(node.target, "__name__", "")
    else:
        return None
    return None if _writes_an_argument(node, name) else _KINDS.get(name)


def _is_of_torch(function: object) -> bool:
    owner = getattr(function, "__objclass__", None)
    return owner is torch._C.TensorBase or getattr(function, "__module__", None) in _MODULES


def _writes_an_argument(node: Node, name: str) -> bool:
    flags = node.args[3:] if name == "dropout" else node.args
    return (
        node.kwargs.get("out") is not None
        or bool(node.kwargs.get("inplace"))
        or (name in _MAY_BE_IN_PLACE and any(isinstance(flag, int) and flag for flag in flags))
    )
