"""A custom node in the shape of ComfyUI-GGUF, which a program in ComfyUI's shape loads and calls."""

FILES = {
    "comfy/cli_args.py": """
from argparse import Namespace
args = Namespace(cpu=False, directml=None, async_offload=None,
                 use_split_cross_attention=False, use_quad_cross_attention=False)
""",
    "comfy/model_management.py": "",
    "nodes.py": """
import sys
from importlib import util

async def load_custom_node(module_path, ignore=(), module_parent="custom_nodes"):
    spec = util.spec_from_file_location(module_path.replace(".", "_x_"), module_path + "/__init__.py")
    sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return True
""",
    "custom_nodes/any.name/__init__.py": "from . import ops",
    "custom_nodes/any.name/ops.py": """
import gguf, torch
from torch.nn import functional as F

expanded = []  # the number of rows of each matrix that the node has decoded

class GGMLTensor(torch.Tensor):
    '''Its bytes are the file's, and its shape is the weight's.'''
    def __new__(cls, blocks, *, tensor_type, tensor_shape):
        new = blocks.as_subclass(cls)
        new.tensor_type, new.tensor_shape, new.patches = tensor_type, tensor_shape, []
        return new
    def to(self, device):
        new = super().to(device)
        new.tensor_shape = self.tensor_shape if new.data.dim() else None  # Dynamo resumes before this
        new.tensor_type, new.patches = self.tensor_type, self.patches
        return new
    shape = property(lambda self: self.tensor_shape)

def dequantize_tensor(tensor, dtype=None, dequant_dtype=None):
    expanded.extend(tensor.shape[:-1])
    floats = gguf.dequantize(tensor.as_subclass(torch.Tensor).cpu().numpy(), tensor.tensor_type)
    return torch.tensor(floats, dtype=dequant_dtype).reshape(tensor.shape).to(tensor.device, dtype)

class Layer:
    bias = dequant_dtype = max_norm = None
    def get_weight(self, tensor, dtype):
        patches = (patch.to(tensor.device, dtype) for patch in tensor.patches)
        return sum(patches, dequantize_tensor(tensor, dtype, self.dequant_dtype))

class GGMLOps:
    class Linear(Layer):
        def forward_ggml_cast_weights(self, input):
            stored = (one for one in (self.weight, self.bias) if one is not None)
            return F.linear(input, *(self.get_weight(one.to(input.device), input.dtype) for one in stored))
    class Embedding(Layer):
        def forward_ggml_cast_weights(self, input, out_dtype=None):
            table = self.get_weight(self.weight.to(input.device), out_dtype or torch.float32)
            return F.embedding(input, table, max_norm=self.max_norm)
""",
    "main.py": """
import comfy.cli_args
import asyncio, os, sys, gguf, nodes, torch

folder = os.path.dirname(__file__) + "/custom_nodes/any.name"
assert asyncio.run(nodes.load_custom_node(folder, set(), module_parent="custom_nodes"))
node = sys.modules[folder.replace(".", "_x_")].ops
from torch_anygpu._packed import strips
strips.STRIP_ELEMENTS = 8 * 256
torch.manual_seed(0)

def stored(kind, *shape, in_file=None):
    kind = gguf.GGMLQuantizationType[kind]
    blocks = torch.from_numpy(gguf.quantize(torch.randn(in_file or shape).numpy() / 16, kind))
    return node.GGMLTensor(blocks, tensor_type=kind, tensor_shape=torch.Size(shape))

def rows_expanded(kind, x, weight, tolerance=1e-5, options={}, **attributes):
    layer = getattr(node.GGMLOps, kind)()
    vars(layer).update(attributes, weight=weight)
    expected = layer.forward_ggml_cast_weights(x, **options)
    for place in "cpu", "cuda":  # offloaded, and loaded
        layer.weight = weight.to(place)
        node.expanded.clear()
        result = layer.forward_ggml_cast_weights(x.cuda(), **options)
        assert type(result) is torch.Tensor and result.is_anygpu
        torch.testing.assert_close(result.cpu(), expected, atol=tolerance, rtol=tolerance)
    return node.expanded

x, tokens, weight = torch.randn(2, 3, 256), torch.tensor([[3, 0, 19]]), stored("Q4_0", 20, 256)
assert rows_expanded("Linear", x, weight, bias=stored("F32", 20)) == []
assert rows_expanded("Linear", x.bfloat16(), weight, 2e-2, bias=stored("F16", 20)) == []
assert rows_expanded("Linear", x, stored("Q4_0", 20, 256, in_file=(10, 512))) == []
assert rows_expanded("Embedding", tokens, weight) == []
assert rows_expanded("Embedding", tokens, weight, 1e-3, {"out_dtype": torch.float16}) == []

without_kernel = stored("TQ2_0", 20, 256)
assert rows_expanded("Linear", x, without_kernel) == [8, 8, 4]
assert rows_expanded("Embedding", tokens, without_kernel) == [3]

assert rows_expanded("Linear", x, stored("BF16", 20, 256)) == [20]
assert rows_expanded("Linear", x, weight, dequant_dtype=torch.bfloat16) == [20]
assert rows_expanded("Linear", x[..., :48], stored("Q4_0", 20, 48, in_file=(30, 32))) == [20]
assert rows_expanded("Embedding", tokens, weight, max_norm=0.5) == [20]
weight.patches = [torch.randn(20, 256) / 16]  # a LoRA
assert rows_expanded("Linear", x, weight) == [20]

layer = node.GGMLOps.Linear()
layer.weight, layer.bias = stored("Q8_0", 20, 256), stored("F32", 20)
block = lambda x: layer.forward_ggml_cast_weights(x.sin()).cos()
node.expanded.clear()
compiled = torch.compile(block)(x.cuda())
assert node.expanded == []
torch.testing.assert_close(compiled.cpu(), block(x))

layer = node.GGMLOps.Linear()
layer.weight = stored("Q4_0", 20, 256, in_file=(10, 256))
try:
    layer.forward_ggml_cast_weights(x.cuda())
except RuntimeError as error:
    print(error)
""",
}


def test_it_reads_blocks_where_it_can_and_leaves_the_rest_to_the_node(run_python, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    done = run_python(tmp_path / "main.py", CUDA_VISIBLE_DEVICES="", ANYGPU_VISIBLE_DEVICES="0")
    assert "must have 2880 bytes, but has 1440" in done.stdout and "knows it" not in done.stderr
