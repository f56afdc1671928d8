"""Draws small Triton kernels. As a script, it runs a file of them on a device, and saves the outputs.

All numbers are small and whole, so every order of summation gives the same bits.
"""

import random
import runpy
import sys

import torch

import torch_anygpu

DTYPES = [torch.float32, torch.float16, torch.int8, torch.int16, torch.int32, torch.int64]
LENGTHS = [1, 2, 4, 8, 16, 16, 32, 32, 64]
PITCH, PROGRAMS, MOST_ELEMENTS = 80, 2, 2048
SIZE = 2 * 64 * PITCH


class Drawing:
    """Each tile is an int32 matrix, and each method adds the lines that make one of a given shape."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.tiles, self.names, self.indent = [], [], 0, 1

    def say(self, line):
        self.lines.append("    " * self.indent + line)

    def name(self, expression):
        self.names += 1
        self.say(f"t{self.names} = {expression}")
        return f"t{self.names}"

    def length(self, beside):
        return self.random.choice([one for one in LENGTHS if one * beside <= MOST_ELEMENTS])

    def tile(self, rows, columns, depth):
        known = [name for name, shape in self.tiles if shape == (rows, columns)]
        if known and self.random.random() < 0.25:
            return self.random.choice(known)
        ways = [self.binary, self.reduce, self.scan, self.transpose, self.reshape, self.dot, self.dot]
        ways += [self.interleave, self.split, self.loop, self.branch, self.gather, self.broadcast]
        way = self.random.choice(ways) if depth > 0 else self.load
        name = self.name(f"({way(rows, columns, depth - 1)}).to(tl.int32) % 23")
        self.tiles.append((name, (rows, columns)))
        return name

    def addresses(self, rows, columns):
        down, across = f"tl.arange(0, {rows})[:, None]", f"tl.arange(0, {columns})[None, :]"
        offsets = self.random.choice(
            [f"{down} * {PITCH} + {across}", f"{down} + {across} * {PITCH}", f"{down} * odd + {across}"]
        )
        mask = self.random.choice(
            [f"({down} < odd - 60) & ({across} < even)", f"{down} + {across} != 3", f"{across} >= even - 16"]
        )
        start = self.random.choice([0, 0, 16, 3])
        return f"tl.program_id(0) * {SIZE // 2 - 32} + {start} + {offsets}", mask

    def load(self, rows, columns, depth):
        offsets, mask = self.addresses(rows, columns)
        masking = self.random.choice(["", f", mask={mask}, other=5"])
        return f"tl.load(x{self.random.randrange(2)} + {offsets}{masking})"

    def binary(self, rows, columns, depth):
        a, b = self.tile(rows, columns, depth), self.tile(rows, columns, depth - 1)
        forms = ["{} + {}", "{} * {}", "{} ^ {}", "tl.maximum({}, {})", "tl.where({0} < {1}, {0} - 3, {1})"]
        return self.random.choice(forms).format(a, b)

    def broadcast(self, rows, columns, depth):
        return f"{self.tile(rows, 1, depth)} - 2 * {self.tile(1, columns, depth)}"

    def reduce(self, rows, columns, depth):
        fold = self.random.choice(["sum", "max", "min", "argmax", "xor_sum"])
        source = self.tile(rows, columns, depth)
        return f"{source} + tl.{fold}({source}, {self.random.randrange(2)}, keep_dims=True)"

    def scan(self, rows, columns, depth):
        axis, reverse = self.random.randrange(2), self.random.random() < 0.5
        return f"tl.cumsum({self.tile(rows, columns, depth)}, {axis}, reverse={reverse})"

    def transpose(self, rows, columns, depth):
        return f"tl.trans({self.tile(columns, rows, depth)})"

    def reshape(self, rows, columns, depth):
        return f"tl.reshape({self.tile(columns, rows, depth)}, ({rows}, {columns}))"

    def dot(self, rows, columns, depth):
        inner = max(16, self.length(max(rows, columns)))
        a, b = self.tile(rows, inner, depth), self.tile(inner, columns, depth - 1)
        dtype = self.random.choice(["float16", "float16", "float32", "int8"])
        return f"tl.dot({a}.to(tl.{dtype}), {b}.to(tl.{dtype}))"

    def interleave(self, rows, columns, depth):
        if columns == 1:
            return self.load(rows, columns, depth)
        a, b = self.tile(rows, columns // 2, depth), self.tile(rows, columns // 2, depth - 1)
        return f"tl.reshape(tl.join({a}, {b}), ({rows}, {columns}))"

    def split(self, rows, columns, depth):
        if columns == 64 or rows * columns == MOST_ELEMENTS:
            return self.load(rows, columns, depth)
        pairs = f"tl.reshape({self.tile(rows, 2 * columns, depth)}, ({rows}, {columns}, 2))"
        even, odd = self.name("0"), self.name("0")
        self.say(f"{even}, {odd} = tl.split({pairs})")
        return f"{even} + 2 * {odd}"

    def gather(self, rows, columns, depth):
        source, indices = self.tile(rows, columns, depth), self.tile(rows, columns, depth - 1)
        axis = self.random.randrange(2)
        return f"tl.gather({source}, {indices} & {(rows, columns)[axis] - 1}, {axis})"

    def change_within(self, heading, name, shape, depth):
        outer = list(self.tiles)
        self.say(heading)
        self.indent += 1
        self.tiles.append((name, shape))
        self.say(f"{name} = {name} + {self.tile(*shape, depth)}")
        self.say(f"{name} = {name} % 23")
        self.indent -= 1
        self.tiles = outer

    def loop(self, rows, columns, depth):
        name = self.name(self.tile(rows, columns, depth - 1))
        self.change_within(f"for _ in range({self.random.randrange(4)}, 5, 2):", name, (rows, columns), depth)
        return name

    def branch(self, rows, columns, depth):
        name = self.name(self.tile(rows, columns, depth - 1))
        self.change_within(f"if tl.sum({name}) % 2 == 0:", name, (rows, columns), depth)
        return name

    def kernel(self):
        rows = self.length(1)
        columns = self.length(rows)
        result = self.tile(rows, columns, 3)
        offsets, mask = self.addresses(rows, columns)
        self.say(f"tl.store(out + {offsets}, {result}{self.random.choice(['', f', mask={mask}'])})")
        return "\n".join(self.lines)


def source_of(seeds):
    kernels = (
        f"@triton.jit\ndef kernel_{seed}(x0, x1, out, odd, even):\n{Drawing(seed).kernel()}\n"
        for seed in seeds
    )
    return "import triton\nimport triton.language as tl\n\n" + "\n".join(kernels)


def run(kernel, seed, device):
    """The whole output, so that a stray write shows."""
    choices, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    tensors = [
        torch.randint(-9, 10, (SIZE + 16 * PITCH,), generator=generator).to(device, choices.choice(DTYPES))
        for _ in range(3)
    ]
    kernel[(PROGRAMS,)](*tensors, 67, 32, num_warps=choices.choice([1, 2, 4, 8]))
    return tensors[2].cpu()


def kernels_in(path):
    names = runpy.run_path(str(path))
    return {int(name[7:]): kernel for name, kernel in names.items() if name.startswith("kernel_")}


if __name__ == "__main__":
    source, device, answers = sys.argv[1:]
    torch_anygpu.enable()
    torch.save({seed: run(kernel, seed, device) for seed, kernel in kernels_in(source).items()}, answers)
