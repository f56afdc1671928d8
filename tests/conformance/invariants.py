"""What is compared in place of eigenvectors and singular vectors, whose phases and null spaces are free."""

import torch


def _eigh(values, vectors):
    return values, vectors * values.unsqueeze(-2) @ vectors.mH, (vectors.mH @ vectors).detach()


def _svd(left, values, right):
    count = values.shape[-1]
    product = left[..., :count] * values.unsqueeze(-2) @ right[..., :count, :]
    return values, product, (left.mH @ left).detach(), (right @ right.mH).detach()


def _old_svd(left, values, right):
    return _svd(left, values, right.mH)


_FOR_ENTRY = {"linalg.eigh": _eigh, "linalg.svd": _svd} | dict.fromkeys(
    ["svd", "svd_lowrank", "pca_lowrank"], _old_svd
)


def has_free_factors(entry):
    return entry in _FOR_ENTRY


def of(entry, outputs):
    """The values, the factors' product and their Gram matrices. Zeros keep their shapes and strides."""
    return [*_FOR_ENTRY[entry](*outputs), *map(torch.zeros_like, outputs)]
