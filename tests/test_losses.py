import pytest
import torch
import torch.nn.functional as F
from parity import DEVICE, Sampler, check, summed, with_gradients

REDUCTIONS = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
TOLERANCE = {"strides": False, **summed(torch.float32, 100)}


@REDUCTIONS
@pytest.mark.parametrize("shape", [[5], [9, 5], [3, 5, 2, 4], [0, 5]])
def test_cross_entropy(shape, reduction):
    sampler = Sampler("cross entropy")
    scores = sampler.tensor(shape, torch.float32)
    labels = torch.randint(5, shape[:1] + shape[2:] if len(shape) > 1 else [], generator=sampler.generator)
    for weight, options in (
        (None, {}),
        (torch.arange(1.0, 6.0), {"ignore_index": 2, "label_smoothing": 0.1}),
    ):

        def loss(scores, labels, weight=weight, options=options):
            weight = None if weight is None else weight.to(scores.device)
            return F.cross_entropy(scores, labels, weight, reduction=reduction, **options)

        check(with_gradients(loss), scores, labels, **TOLERANCE)


@REDUCTIONS
@pytest.mark.parametrize(
    "name",
    [
        "mse_loss",
        "l1_loss",
        "smooth_l1_loss",
        "huber_loss",
        "binary_cross_entropy",
        "binary_cross_entropy_with_logits",
        "kl_div",
    ],
)
@pytest.mark.filterwarnings("ignore:reduction")
def test_losses_of_pairs(name, reduction):
    sampler = Sampler(name)
    pair = [sampler.tensor([7, 9], torch.float32) for _ in range(2)]
    pair = [x.sigmoid() for x in pair] if name.startswith(("binary", "kl")) else pair
    check(with_gradients(lambda x, y: getattr(F, name)(x, y, reduction=reduction)), *pair, **TOLERANCE)


def test_a_label_out_of_range_is_reported():
    with pytest.raises(IndexError, match="nll_loss"):
        F.cross_entropy(torch.ones(2, 3, device=DEVICE), torch.tensor([0, 3], device=DEVICE)).item()
