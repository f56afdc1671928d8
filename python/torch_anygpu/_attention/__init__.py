"""PyTorch's forms of attention that do not go through `scaled_dot_product_attention`'s choice of a kernel."""

from torch_anygpu._attention import block_masks, flex, varlen


def install() -> None:
    block_masks.install()
    flex.install()
    varlen.install()
