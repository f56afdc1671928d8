"""A softmax in Triton, which runs unchanged on CUDA and on anygpu.

python examples/triton_softmax.py [cuda | anygpu]
"""

import sys

import torch
import triton
import triton.language as tl

import torch_anygpu


@triton.jit  # type: ignore[untyped-decorator]
def softmax_rows(x: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    row = tl.load(x + places, mask=columns < width, other=float("-inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + places, weights / tl.sum(weights), mask=columns < width)


def softmax(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    rows, width = x.shape
    softmax_rows[(rows,)](x, out, width, BLOCK=triton.next_power_of_2(width))
    return out


if __name__ == "__main__":
    device = sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "anygpu"
    if device == "anygpu":
        torch_anygpu.enable()
    x = torch.randn(64, 1000)
    torch.testing.assert_close(softmax(x.to(device)).cpu(), x.softmax(1))
    print(f"The kernel gives PyTorch's softmax on {device}.")
