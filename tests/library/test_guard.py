"""The guard's rounds within a call, and its history between calls."""

import math

import pytest
import torch
from clustered_calls import assert_alike, on_both, run, shuffled
from numerics import DEVICE, GPU, MODES, TOLERANCE, error, exact, qkv

from winnow_attention import Sparsity, attention
from winnow_attention.kernels.pipeline.orders import natural_plan
from winnow_attention.kernels.spec.constants import MOST_FALL


@pytest.mark.parametrize("precision", MODES if GPU else ["int8-full"])
def test_the_guard_agrees_with_its_reference(request, precision):
    q, k, v = qkv(*((1100, 1500) if GPU else (100, 700)), kv_heads=1, dim=128)
    q[:, 0] /= 4  # one head holds the limit, and the other is raised
    k, v = k + 1, v + (1.6 / math.sqrt(v.shape[2]))
    plan = shuffled(q, k, Sparsity(density=0.2, error_limit=0.3))
    found, due = on_both(request, q, k, v, sparsity=plan, precision=precision)
    assert due.stats.guard_level[0, 0] == found.stats.guard_level[0, 0] == 0 < due.stats.guard_level[0, 1]
    torch.testing.assert_close(found.stats.guard_level, due.stats.guard_level, rtol=0, atol=0.1)
    torch.testing.assert_close(found.stats.history, due.stats.history, rtol=0, atol=0.15)
    assert_alike(found, due, precision)


@pytest.mark.parametrize("on", ["full_speed", pytest.param("kernels", marks=pytest.mark.exhaustive)][: 2 - GPU])
def test_a_history_starts_a_head_where_it_ended_and_lets_it_fall_again(request, on):
    request.getfixturevalue(on)
    q, k, v = qkv(*((64, 900) if on == "kernels" else (1000, 3000)), heads=1, dim=128)
    hard, easy = q / 2, q / 16
    plan = natural_plan(Sparsity(density=0.1, error_limit=0.3), q, k)

    def step(q, history):
        return run(q, k, v, plan, precision="int8", history=history).stats

    first = step(hard, None)
    assert first.guard_level > 0.8 and first.history[0, 0, 0] >= first.guard_level
    stats = step(easy, first.history)  # so easy that no try follows the first
    assert float(stats.guard_level) == pytest.approx(float(first.history[0, 0, 0]), abs=0.01)
    levels = [float(stats.guard_level)]
    while levels[-1] > 0 and len(levels) < 12:
        stats = step(easy, stats.history)
        levels.append(float(stats.guard_level))
    assert levels == pytest.approx([max(0, levels[0] + n * math.log2(MOST_FALL)) for n in range(len(levels))], abs=0.02)
    assert levels[-1] == 0 and stats.history[0, 0, 2] == 1 + len(levels)
    again = step(hard, stats.history)
    assert again.error <= 0.3 and float(again.guard_level) == pytest.approx(float(first.guard_level), abs=0.5)


def test_the_audits_rows_move_with_the_step_and_its_rounding_can_be_reused(full_speed):
    q, k, v = qkv(1000, heads=1, dim=128)
    plan = natural_plan(Sparsity(density=1, error_limit=0), q, k)  # so that all of the error is rounding
    first = run(q, k, v, plan, precision="int8")
    measured, reused = (
        run(q, k, v, plan, precision="int8", history=first.stats.history, reuse_rounding=reuse).stats
        for reuse in (False, True)
    )
    true = error(first.out - v.mean(2, keepdim=True).double(), exact(q, k, v) - v.mean(2, keepdim=True))
    assert [float(x.error) for x in (first.stats, measured, reused)] == pytest.approx([true] * 3, rel=0.15)
    assert measured.history[0, 0, 1] != first.stats.history[0, 0, 1] == reused.history[0, 0, 1]


@pytest.mark.parametrize("on", ["full_speed", "kernels"][: 2 - GPU])
def test_values_whose_squares_overflow_leave_the_guard_working(request, on):
    request.getfixturevalue(on)
    size = (2000, 2000, torch.bfloat16) if on == "full_speed" else (64, 600, torch.float32)
    q, k, v = qkv(*size[:2], heads=2 if on == "full_speed" else 1, dim=128, dtype=size[2])
    v[:, :, 333, 5] = 1e30
    result = run(q, k, v, natural_plan(Sparsity(), q, k))
    assert result.stats.error.isfinite().all() and error(result.out, exact(q, k, v)) < 0.3


def test_a_head_that_cannot_be_audited_runs_dense(kernels):
    q, k, v = qkv(60, 500, heads=1, dim=128 if GPU else 32)
    visible = torch.arange(500, device=DEVICE) != 99
    due = exact(q, k, v, mask=visible)
    v[:, :, 99] = math.nan
    plan = shuffled(q, k, Sparsity(density=0.5, error_limit=100))
    assert error(attention(q, k, v, mask=visible, precision="int8", sparsity=plan), due) < TOLERANCE["int8"]
