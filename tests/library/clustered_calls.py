"""Inputs and comparisons that the clustered method's tests share."""

import pytest
import torch
from numerics import GPU, TOLERANCE, error, gaussian, qkv

from winnow_attention import Plan
from winnow_attention.kernels.pipeline import attend
from winnow_attention.kernels.spec.call import Execution, make_call

SLOW_ON_THE_CPU = () if GPU else pytest.mark.exhaustive


def clumped(q_len, kv_len=None, *, sharpness=0.6, **options):
    """Each token is near one of six centres, in no order."""
    q, k, v = qkv(q_len, kv_len, **options)
    centres = gaussian(6, q.shape[3], seed=9, dtype=q.dtype, device=q.device)
    q, k, v = (centres[torch.arange(x.shape[2]) ** 2 % 11 % 6] + 0.3 * x for x in (q, k, v))
    return sharpness * q, k, v


def shuffled(q, k, sparsity):
    """A plan that costs nothing to make."""
    return Plan(sparsity, *(gaussian(*x.shape[:3], seed=7, dtype=torch.float32).argsort(2).int() for x in (q, k)))


def run(q, k, v, sparsity, **options):
    return attend.run(make_call(q, k, v, sparsity=sparsity, **options))


def on_both(request, *inputs, **options):
    """The kernels' result and the reference's."""
    call = make_call(*inputs, **options)
    due = attend.run(call, Execution(reference=True))
    request.getfixturevalue("kernels")
    return attend.run(call), due


def assert_alike(found, due, precision):
    """A key whose score is near the threshold may fall either way, so most rows are held closer than all.

    More do so in a GPU's longer calls, which may differ by a tenth of the method's own error.
    """
    unrounded = precision.startswith("fp8") and not GPU  # the interpreter does not round to FP8, and the reference does
    gaps = (found.out.float() - due.out.float()).norm(dim=3) / due.out.float().norm(dim=3)
    assert gaps.median() < TOLERANCE[precision] + 0.1 * due.stats.error.max() * GPU
    assert error(found.out, due.out) < TOLERANCE[precision] + 0.2 * due.stats.error.max()
    torch.testing.assert_close(found.stats.density, due.stats.density, rtol=0.05, atol=0)
    torch.testing.assert_close(
        found.stats.error, due.stats.error, rtol=0.1, atol=TOLERANCE[precision] if unrounded else 0.002
    )
    if due.lse is not None:
        assert (found.lse - due.lse).abs().median() < TOLERANCE[precision]
