"""The clustered method against its definition, and the audit against the true error.

On a GPU the clips have 32,760 tokens. The CPU takes smaller ones, and the interpreter a few heads of the smallest.
"""

import functools

import definition
import pytest
import torch
import torch.nn.functional as F
from numerics import DEVICE, GPU, gaussian

from winnow_attention import Sparsity
from winnow_attention.demo.model import LAYERS, load_toy, sample, sdpa
from winnow_attention.kernels import reference
from winnow_attention.kernels.pipeline import attend, planner
from winnow_attention.kernels.spec.call import Call
from winnow_attention.kernels.spec.sparsity import PRESETS

pytestmark = pytest.mark.xdist_group("toy activations")
SLOW_ON_THE_CPU = () if GPU else pytest.mark.exhaustive
slow_on_the_cpu = SLOW_ON_THE_CPU or (lambda test: test)
LARGE, SMALL = ((21, 30, 52), (8, 24, 32)) if GPU else ((8, 16, 24), (4, 16, 20))
DENSITY, LIMIT = PRESETS["balanced"]
SHARP = 2.5  # times q, which makes the small model's heads as sharp as a large model's


@functools.cache
def activations(grid, steps):
    """q, k and v of every layer at each step but the first, joined along heads."""
    seen = []

    def capture(q, k, v, layer):
        seen.append([x.transpose(1, 2).half() for x in (q, k, v)])
        return sdpa(q, k, v, layer)

    sample(load_toy(DEVICE), grid, 0, steps, capture)
    return [torch.cat(heads, 1) for heads in zip(*seen[LAYERS:], strict=True)]


def head_errors(out, q, k, v):
    truth = F.scaled_dot_product_attention(q.float(), k.float(), v.float())
    return ((out - truth).norm(dim=(2, 3)) / (truth - v.float().mean(2, keepdim=True)).norm(dim=(2, 3)))[0]


def ours(q, k, v, **sparsity):
    result = attend.run(Call(q, k, v, precision="auto", sparsity=Sparsity(**sparsity), audit=True))
    return head_errors(result.out, q, k, v), result.stats


def defined(q, k, v, density):
    heads = zip(*(x[0].float() for x in (q, k, v)), strict=True)
    outs = [definition.attention(*head, density) for head in heads]
    return head_errors(torch.stack(outs)[None], q, k, v)


@pytest.fixture(params=["reference", pytest.param("kernels", marks=SLOW_ON_THE_CPU)])
def on(request, monkeypatch):
    if request.param == "kernels":
        request.getfixturevalue("kernels")
    else:
        for module in (attend, planner):
            monkeypatch.setattr(module, "backend_for", lambda *_: reference)
    return request.param


@pytest.mark.parametrize("sharpness", [1, SHARP])
def test_the_error_is_within_a_tenth_of_the_definitions(on, sharpness):
    grid, every = (LARGE, 11 if GPU else 5) if GPU == (on == "kernels") else (SMALL, 23)
    q, k, v = (x[:, ::every] for x in activations(grid, 8 if grid == LARGE else 5))
    q, density = sharpness * q, DENSITY if GPU else 0.1 if grid == LARGE else 0.25  # short clips have a floor
    errors, due = ours(q, k, v, density=density, error_limit=0)[0], defined(q, k, v, density)
    print(f"mean error {errors.mean():.4f}, the definition's {due.mean():.4f}")
    assert errors.mean() < 1.1 * due.mean()


@functools.cache
def true_and_audited(method, limit, sharpness):
    q, k, v = activations(LARGE, 8)
    errors, stats = ours(sharpness * q, k, v, method=method, error_limit=limit)
    audited = stats.error[0]
    close = float(((audited / errors - 1).abs() < 1 / 3).float().mean())
    print(f"true {errors.mean():.4f}, audited {audited.mean():.4f}, close {close:.2f}, worst {errors.max():.3f}")
    assert len(errors) >= 100 and stats.guard_level.any()
    return errors, audited, close


@pytest.mark.parametrize(("method", "limit"), [("clustered", 0.1), pytest.param("sla", 0.2, marks=SLOW_ON_THE_CPU)])
def test_the_audit_tells_the_true_error_and_the_guard_holds_it(full_speed, method, limit):
    errors, audited, close = true_and_audited(method, limit, 1)
    assert float(audited.mean()) == pytest.approx(float(errors.mean()), rel=0.1)
    assert close >= 0.9
    assert (errors > 1.3 * limit).float().mean() <= 0.01 and errors.max() < 1.5 * limit


@slow_on_the_cpu
def test_the_guard_holds_nine_sharp_heads_in_ten(full_speed):
    errors, audited, _ = true_and_audited("clustered", LIMIT, SHARP)
    assert float(audited.mean()) == pytest.approx(float(errors.mean()), rel=0.2)
    assert (errors < 1.3 * LIMIT).float().mean() >= 0.9


@slow_on_the_cpu
def test_nine_sharp_heads_in_ten_are_audited_within_a_third():
    assert true_and_audited("clustered", LIMIT, SHARP)[2] >= 0.9


def with_sinks(q, k, v):
    """Four keys take about half of every query's softmax."""
    sinks = torch.arange(4) * 501 + 77
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, sinks] = 0
    level = (q[:, :, ::16].float() @ k.float().mT / 128**0.5).logsumexp(3).mean(2, keepdim=True)
    k[:, :, sinks, 0] = ((level - torch.tensor(4.0).log()) * 128**0.5 / 8).half()
    v[:, :, sinks] = 3 * v.std() * gaussian(4, 128)
    return q, k, v


def attending_to_themselves(q, k, v):
    x = 1.1 * gaussian(*q.shape)
    return x, x, v


def attending_to_their_neighbours(q, k, v):
    x = 3.3 * F.avg_pool2d(gaussian(*q.shape, dtype=torch.float32), (9, 1), 1, (4, 0)).half()
    return x, x, v


def with_loud_channels(q, k, v):
    """Four of the keys' channels are 30 times the rest and vary together, where the queries all but cancel them."""
    k[..., :4] = 30 * k.std() * gaussian(*k.shape[:3], 1)
    q[..., :4] = q[..., :1] * torch.tensor([1, -1, 1, -1], device=DEVICE) + q[..., :4] / 100
    return q, k, v


@pytest.mark.parametrize(
    ("change", "most"),
    [
        (with_sinks, 1.1),
        (attending_to_themselves, 1.1),
        (attending_to_their_neighbours, 1.1),
        (with_loud_channels, 0.5),
    ],
)
def test_heads_that_real_models_have_do_as_well_as_in_the_definition(full_speed, change, most):
    """Loud channels mislead the definition's variances, and must not mislead the sketches."""
    q, k, v = change(*(x[:, ::19].clone() for x in activations(LARGE, 8)))
    result = attend.run(Call(q, k, v, sparsity=Sparsity(error_limit=0)))
    errors, due = head_errors(result.out, q, k, v), defined(q, k, v, DENSITY)
    print(f"mean error {errors.mean():.4f}, the definition's {due.mean():.4f}")
    assert errors.mean() < most * due.mean()
