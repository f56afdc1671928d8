"""An operation that recurs repeats its launches on new memory. One that only resembles it must not."""

import pytest
import torch
from parity import check, check_error

F = torch.nn.functional


def kept_between(a, b):
    between = a + b
    return between, between * b


def added_and_normalized(a, b, gain):
    return F.layer_norm(a + b, a.shape[1:], gain)


LOOKALIKES = {
    "aliases": [
        lambda a, b: a - b,
        lambda a, b: b - a,
        lambda a, b: a - a,
        lambda a, b: a.sub_(b),
        lambda a, b: torch.sub(a, b, out=b),
    ],
    "offsets": [lambda a, b, i=i: a[:, i : i + 8] + b[:, 4:12] for i in (0, 1, 4)],
    "strides": [lambda a, b: a + b, lambda a, b: a + b.t(), lambda a, b: a + b[0], lambda a, b: a + b[:, :1]],
    "numbers": [lambda a, b, n=n: a.long() * n + b.long() for n in (2, 3, 2**32 + 2)],
    "dtypes": [lambda a, b, d=d: a.to(d) * b.to(d) for d in (torch.half, torch.bfloat16, torch.int16)],
    "results that are kept": [lambda a, b: (a + b) * b, kept_between],
    "folds": [lambda a, b, f=f, d=d: f(a * b, d) for f in (torch.sum, torch.amax) for d in (0, 1)],
    "split folds": [lambda a, b, n=n: a.expand(n, -1, -1).sum() for n in (1000, 1001)],
    "rows": [
        lambda a, b: added_and_normalized(a, b, None),
        lambda a, b: added_and_normalized(a, b, a[0]),
        lambda a, b: added_and_normalized(a, b, b[0]),
    ],
    "products": [
        lambda a, b: a @ b,
        lambda a, b: a @ a,
        lambda a, b: a @ b.t(),
        lambda a, b: torch.addmm(a, a, b, beta=2),
        lambda a, b: torch.addmm(a, a, b, beta=3),
        lambda a, b: a.repeat(1, 200) @ b.repeat(200, 1),
    ],
    "paddings": [
        lambda a, b, p=p: F.conv2d(a[None, None], b.view(16, 1, 4, 4), stride=8, padding=p) for p in (0, 1)
    ],
}


@pytest.mark.parametrize("difference", LOOKALIKES)
def test_lookalikes_keep_their_own_launches(difference):
    for _ in range(4):
        for operation in LOOKALIKES[difference]:
            check(operation, *torch.randint(-4, 5, (2, 16, 16)).float().unbind())
            check(operation, *(torch.randint(-4, 5, (16, 16)).float() for _ in range(2)))


def test_a_recurring_operation_still_refuses_two_devices(run_python, mock_loader):
    code = """
import pytest, torch
a, b, other = (torch.ones(4, 4, device=d) for d in ("anygpu:0", "anygpu:0", "anygpu:1"))
for _ in range(3):
    assert (a @ b).sum() == 64
with pytest.raises(RuntimeError, match="same device"):
    a @ other
assert (a @ b).sum() == 64
"""
    run_python("-c", code, **mock_loader, MOCK_GPUS="discrete:1 discrete:2")


def test_a_recurring_call_heeds_what_its_result_depends_on():
    whole, half, zero = torch.arange(1, 7), torch.tensor(0.1), torch.zeros(6)
    calls = [
        (torch.mul, whole, 2),
        (torch.mul, whole, 2.0),
        (torch.mul, whole, True),
        (torch.mul, zero, 0.0),
        (torch.mul, zero, -0.0),
        (lambda x: x * 0.1, whole),
        (lambda x: x * half.double(), whole),
        (lambda x: x * torch.tensor(0.1, dtype=torch.double), whole.float()),
        (lambda x: x.add(x, alpha=2), whole),
        (lambda x: x.clamp(min=3), whole),
        (lambda x: x.clamp(max=3), whole),
        (lambda x: x.div(-4, rounding_mode="floor"), whole.float()),
        (lambda x: x.div(-4, rounding_mode="trunc"), whole.float()),
        (lambda x: x.view(1, 6) + 1, whole),
        (lambda x: x.view(6, 1) + 1, whole),
        (lambda x: x.view(2, 3).t() + 1, whole),
        (lambda x: x[:3].add_(x[3:]), whole),
        (lambda x, y: x[:3].add_(y[1:4]), whole, whole.clone()),
        (lambda x: x * x.conj(), whole * 1j + 1),
        (lambda x: x * x, whole * 1j + 1),
        (torch.floor_divide, whole, whole),
    ]
    refused = [
        (lambda x: x.add(x, alpha=2.5), whole),
        (lambda x: x[:3].add_(x[1:4]), whole),
        (torch.floor_divide, whole, zero.long()),
    ]
    for _ in range(3):
        for call, *arguments in calls:
            check(call, *arguments)
        for call, *arguments in refused:
            check_error(call, *arguments)


def test_a_recurring_call_follows_the_default_dtype():
    x = torch.arange(4, device="anygpu")
    try:
        for dtype in [torch.float32] * 3 + [torch.float16] * 3:
            torch.set_default_dtype(dtype)
            assert (x / 2).dtype == x.sqrt().dtype == dtype
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_recurring_call_leaves_a_lazy_clone_alone():
    x = torch.zeros(4, device="anygpu")
    for before in range(4):
        clone = x._lazy_clone()
        x.add_(1)
        assert clone.tolist() == [before] * 4
