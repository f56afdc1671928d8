"""What nn.TransformerEncoder, its layers and nn.MultiheadAttention do in evaluation, with no gradients."""

import copy

import pytest
import torch
from parity import DEVICE, ROUNDS, Sampler, assert_same
from torch import nn
from torch.utils._pytree import tree_map_only

from torch_anygpu import export_web

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
WIDTH, LENGTH = 8, 5


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def randomized(module):
    for parameter in module.parameters():
        nn.init.uniform_(parameter, -0.5, 0.5)
    return module.eval()


def encoder(norm=None, mask_check=True, **options):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True, **options)
    return randomized(nn.TransformerEncoder(layer, 2, norm, mask_check=mask_check))


def padding_after(*lengths):
    return torch.arange(LENGTH) >= torch.tensor(lengths).unsqueeze(1)


def compare(module, *arguments, **options):
    moved, moved_options = tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), (arguments, options))
    expected = module(*arguments, **options)
    assert_same(copy.deepcopy(module).to(DEVICE)(*moved, **moved_options), expected, str(options), **CLOSE)
    return expected


def test_an_encoder_leaves_zeros_as_padding():
    padding = padding_after(4, 0, 2)
    assert not compare(encoder(), torch.randn(3, LENGTH, WIDTH), src_key_padding_mask=padding)[padding].any()


def test_encoders_with_any_options_and_masks():
    draw = Sampler("encoders")
    for _ in range(24 * ROUNDS):
        model = encoder(
            draw.choice([None, nn.LayerNorm(WIDTH)]),
            mask_check=draw.random() < 0.5,
            activation=draw.choice(["relu", "gelu"]),
            norm_first=draw.random() < 0.2,
        )
        if draw.random() < 0.3:  # the layer then takes the nested tensor one operator at a time
            model.layers[0].linear1.register_forward_hook(lambda module, inputs, out: out * 2)
        padding = padding_after(*(draw.randint(1, LENGTH) for _ in range(3)))
        padding = padding.flip(1) if draw.random() < 0.3 else padding
        mask = torch.rand(LENGTH, LENGTH) < 0.2 if draw.random() < 0.2 else None
        compare(model, torch.randn(3, LENGTH, WIDTH), mask, src_key_padding_mask=padding)


def test_a_whole_transformer_attends_to_the_zeros():
    model = randomized(nn.Transformer(WIDTH, 2, 1, 1, 16, batch_first=True))
    source, target = torch.randn(2, LENGTH, WIDTH), torch.randn(2, 3, WIDTH)
    compare(model, source, target, src_key_padding_mask=padding_after(5, 2))


def test_an_encoder_under_autocast():
    """Whether PyTorch then packs the batch depends on its version."""
    model, x, padding = encoder(), torch.randn(2, LENGTH, WIDTH), padding_after(5, 2)
    expected = model(x, src_key_padding_mask=padding)
    with torch.autocast(DEVICE, torch.float16):
        actual = model.to(DEVICE)(x.to(DEVICE), src_key_padding_mask=padding.to(DEVICE))
    assert_same(actual.float()[~padding], expected[~padding], rtol=0, atol=2e-2)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("average", [False, True])
def test_attention_with_masks_and_nested_tensors(need_weights, average):
    attention = randomized(nn.MultiheadAttention(WIDTH, 2, batch_first=True))
    moved = copy.deepcopy(attention).to(DEVICE)

    def run(module, x, **masks):
        out, weights = module(x, x, x, need_weights=need_weights, average_attn_weights=average, **masks)
        return out.to_padded_tensor(0) if out.is_nested else out, weights

    x, future = torch.randn(3, LENGTH, WIDTH), torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
    for masks in (
        {"key_padding_mask": padding_after(5, 0, 2)},
        {"attn_mask": future},
        {"attn_mask": future, "key_padding_mask": padding_after(5, 4, 2).flip(1)},
        {"attn_mask": torch.rand(6, LENGTH, LENGTH) < 0.5},
    ):
        on_device = {name: mask.to(DEVICE) for name, mask in masks.items()}
        assert_same(run(moved, x.to(DEVICE), **on_device), run(attention, x, **masks), str(masks), **CLOSE)
    nested = torch.nested.nested_tensor([x[0, :2], x[1, :4]])
    assert_same(run(moved, nested.to(DEVICE)), run(attention, nested), **CLOSE)
    assert_same(run(moved, x[:0].to(DEVICE)), run(attention, x[:0]))


def test_a_graph_follows_the_padding_of_each_replay():
    model, x = encoder(nn.LayerNorm(WIDTH)), torch.randn(2, LENGTH, WIDTH)
    moved, batch, mask = copy.deepcopy(model).to(DEVICE), x.to(DEVICE), padding_after(5, 5).to(DEVICE)
    graph = torch.anygpu.Graph()
    with torch.anygpu.graph(graph):
        result = moved(batch, src_key_padding_mask=mask)
    for padding in (padding_after(5, 2), padding_after(0, 3), padding_after(4, 2).flip(1)):
        mask.copy_(padding)
        graph.replay()
        assert_same(result, model(x, src_key_padding_mask=padding), **CLOSE)


def test_an_export_takes_padding_unless_a_layer_has_hooks(tmp_path):
    model, inputs = encoder().to(DEVICE), (torch.randn(2, LENGTH, WIDTH), padding_after(5, 2))

    def export():
        moved = tuple(x.to(DEVICE) for x in inputs)
        export_web(lambda x, padding: model(x, src_key_padding_mask=padding), moved, tmp_path)

    export()
    assert (tmp_path / "manifest.json").exists()
    model.layers[0].register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="enable_nested_tensor=False"):
        export()
