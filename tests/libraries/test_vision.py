import pytest
import torch
import torchvision
from parity import DEVICE, assert_same, check, with_gradients
from torchvision import ops

DTYPES = {torch.float32: {"rtol": 1e-4, "atol": 1e-4}, torch.float64: {"rtol": 1e-10, "atol": 1e-10}}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def boxes(count, extent=20):
    corners = torch.rand(count, 2) * extent - 3
    return torch.cat([corners, corners + torch.rand(count, 2) * 9], 1)


@pytest.mark.parametrize("count", [0, 1, 31, 33, 257, 3000])
@pytest.mark.parametrize("threshold", [0.0, 0.4, 1.0])
def test_nms(count, threshold):
    check(lambda b, s: ops.nms(b, s, threshold), boxes(count).t().contiguous().t(), torch.rand(count))
    check(
        lambda b, s: ops.nms(b, s, threshold),
        boxes(count).round().double(),
        torch.rand(count).round().double(),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("ratio", "aligned"), [(-1, False), (-1, True), (2, False), (3, True)])
def test_roi_align(dtype, ratio, aligned):
    for count in (0, 9):
        regions = torch.cat([torch.randint(2, (count, 1)), boxes(count, 30)], 1).to(dtype)
        image = torch.randn(2, 11, 13, 3, dtype=dtype).permute(0, 3, 1, 2)
        align = with_gradients(
            lambda x, at=regions: ops.roi_align(x, at.to(x.device), (3, 2), 0.5, ratio, aligned)
        )
        check(align, image, strides=False, **DTYPES[dtype])


def test_a_region_of_a_missing_image_is_an_error():
    with pytest.raises((IndexError, RuntimeError), match="roi_align"):
        regions = torch.tensor([[2.0, 0, 0, 3, 3]], device=DEVICE)
        ops.roi_align(torch.ones(2, 1, 4, 4, device=DEVICE), regions, 2).cpu()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("batch", "groups", "offset_groups"), [(1, 1, 1), (3, 2, 3), (0, 1, 2)])
def test_deform_conv2d(dtype, masked, batch, groups, offset_groups):
    def convolve(x, offset, weight, bias, mask=None):
        return ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask)

    taps = offset_groups * 6
    shapes = [(batch, 6, 7, 8), (batch, 2 * taps, 4, 6), (4, 6 // groups, 3, 2), (4,), (batch, taps, 4, 6)]
    arguments = [torch.randn(shape, dtype=dtype) * 2 for shape in shapes[: 4 + masked]]
    check(with_gradients(convolve), *arguments, strides=False, **DTYPES[dtype])


def test_autocast_computes_in_float32():
    image, regions, scores = torch.randn(1, 2, 8, 8).half(), boxes(5, 8), torch.rand(5).half()
    offset, weight = torch.randn(1, 8, 7, 7), torch.randn(3, 2, 2, 2)

    def run(image, regions, scores, offset, weight):
        kept = ops.nms(regions, scores, 0.3)
        return ops.roi_align(image, [regions], 2), ops.deform_conv2d(image, offset, weight), kept

    aligned, convolved, kept = run(image.float(), regions, scores.float(), offset, weight)
    with torch.autocast(DEVICE, torch.float16):
        actual = run(*(x.to(DEVICE) for x in (image, regions, scores, offset, weight)))
    assert_same(actual, (aligned.half(), convolved.half(), kept))


def test_mask_rcnn_trains_without_a_fallback():
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, stride=4))
    backbone.out_channels = 8
    detection = torchvision.models.detection
    model = detection.MaskRCNN(
        backbone,
        2,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((8, 16),), ((1.0,),)),
        box_batch_size_per_image=8,
        mask_head=torch.nn.Conv2d(8, 256, 1),
    ).to(DEVICE)
    masks = torch.zeros(1, 32, 32, dtype=torch.uint8)
    masks[:, 4:20, 4:20] = 1
    target = {"boxes": torch.tensor([[4.0, 4, 20, 20]]), "labels": torch.tensor([1]), "masks": masks}
    image = torch.rand(3, 32, 32, device=DEVICE)
    sum(model([image], [{key: x.to(DEVICE) for key, x in target.items()}]).values()).backward()
    assert all(x.grad.isfinite().all() for x in model.parameters()) and backbone[0].weight.grad.any()


def test_audio_features():
    import torchaudio

    def features(x):
        spectrum = torchaudio.transforms.MFCC(n_mfcc=8, melkwargs={"n_mels": 16}).to(x.device)(x)
        return spectrum, torchaudio.functional.lowpass_biquad(x[:, :64] / 9, 16000, 2000)

    check(features, torch.randn(2, 1000), strides=False, rtol=1e-3, atol=1e-3)
