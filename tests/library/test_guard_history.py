"""What the guard learns of a head at one step reaches that head at the next step, and nothing else."""

import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from winnow_attention import SamplingRun
from winnow_attention.kernels.pipeline import attend
from winnow_attention.sampling.guard_history import ROUNDING_LIFETIME, GuardHistory

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

GENERATOR = torch.Generator().manual_seed(0)
Q, K, V = torch.randn(3, 1, 2, 900, 32, generator=GENERATOR).bfloat16()  # on the CPU, so the reference runs
LATENT, OTHER_LATENT = torch.randn(2, 1, 99, generator=GENERATOR)
# Random queries need far more keys than the density gives them. Queries of zeros attend evenly, and need none.
HARD, EASY = 2 * Q, 0 * Q
FIRST_IS_HARD = torch.cat([HARD[:, :1], EASY[:, 1:]], 1)


def a_run(steps, layers=1, **inputs):
    return SamplingRun(steps, layers, min_tokens=0, density=0.1, error_limit=0.2, **inputs)


def forward(run, step, *queries, latent=LATENT, window=None):
    """One batch, with a condition of the latent for each of the queries."""
    run.begin_forward(step, latent.expand(len(queries), -1), window)
    k, v = (x.expand(len(queries), -1, -1, -1) for x in (K, V))
    return run.attention(torch.cat(queries), k, v, layer=0)


def raised(run):
    return [entry.raised_heads for entry in run.record.entries]


@pytest.fixture
def calls(monkeypatch):
    """Each call that reaches the kernels, with its stats."""
    seen, run = [], attend.run

    def watched(call, execution):
        result = run(call, execution)
        seen.append((call, result.stats))
        return result

    monkeypatch.setattr(attend, "run", watched)
    return seen


def test_a_heads_level_carries_to_the_next_step_and_then_falls_back(calls):
    with a_run(12) as run:
        for step in range(12):
            forward(run, step, EASY if step else FIRST_IS_HARD)
    first, second = torch.cat([stats.guard_level for _, stats in calls]).T.tolist()
    assert first[0] > 1 and first[1] >= first[0] - 0.05 and first[-1] == 0
    assert all(later < level or later == 0 for level, later in itertools.pairwise(first[1:]))
    assert second == [0] * 12
    assert raised(run) == [level > 0 for level in first]


def test_the_rounding_is_measured_at_a_heads_first_call_and_then_now_and_again(calls):
    steps = 2 * ROUNDING_LIFETIME + 1
    with a_run(steps, precision="int8") as run:
        for step in range(steps):
            forward(run, step, HARD)
    measured = [step for step, (call, _) in enumerate(calls) if not call.reuse_rounding]
    assert measured == [
        0,
        ROUNDING_LIFETIME,
        steps - 1,
    ]
    assert all((stats.error > 0).all() for _, stats in calls)  # a head that went dense still shows its rounding


def test_conditions_have_their_own_levels_and_the_same_bits_batched_or_not():
    def sampled(batched):
        with a_run(3) as run:
            outs = [
                forward(run, step, *batch)
                for step, queries in enumerate([(FIRST_IS_HARD, EASY), (Q / 8, Q / 8), (EASY, HARD)])
                for batch in ([queries] if batched else zip(queries))
            ]
        return torch.cat(outs), [density for entry in run.record.entries for density in entry.item_densities]

    (together, densities), (apart, due) = sampled(True), sampled(False)
    assert torch.equal(together, apart) and densities == due
    assert densities[2] > densities[3]  # the same queries, after different ones


def test_a_condition_that_joins_the_batch_starts_afresh_and_the_other_keeps_its_level(calls):
    with a_run(2) as run:
        forward(run, 0, HARD)
        forward(run, 1, EASY, EASY)
    call, stats = calls[1]
    assert (stats.guard_level > 0).tolist() == [[True, True], [False, False]] and not call.reuse_rounding


@pytest.mark.parametrize("elsewhere", [{"layer": 1}, {"window": (0, 1)}, {"latent": OTHER_LATENT}], ids=str)
def test_a_level_stays_in_its_own_layer_window_and_tile(elsewhere):
    with a_run(2, layers=2) as run:
        for step, q in enumerate([HARD, EASY]):
            forward(run, step, q)
            if "layer" in elsewhere:
                run.attention(EASY, K, V, **elsewhere)
            else:
                forward(run, step, EASY, **elsewhere)
    assert raised(run) == [2, 0, 2, 0]


def test_each_of_a_layers_calls_has_its_own_levels():
    with a_run(2) as run:
        for step, q in enumerate([HARD, EASY]):
            forward(run, step, EASY)
            run.attention(q, K, V, layer=0)
    assert raised(run) == [0, 2, 0, 2]


def test_runs_share_no_level_whether_in_turn_or_in_two_threads():
    def sampled(first, wait=lambda: None):
        with a_run(2) as run:
            forward(run, 0, first)
            wait()
            forward(run, 1, EASY)
        return raised(run)

    assert [sampled(HARD), sampled(EASY)] == [[2, 2], [0, 0]]
    barrier = threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(sampled, [HARD, EASY], [barrier.wait] * 2)) == [[2, 2], [0, 0]]


def test_the_history_is_freed_when_the_run_ends_though_the_run_is_still_held(monkeypatch):
    held, keep = [], GuardHistory.keep

    def watched(self, keys, history):
        keep(self, keys, history)
        held.extend(weakref.ref(kept.history) for kept in self._kept.values())

    monkeypatch.setattr(GuardHistory, "keep", watched)
    with a_run(1) as run:
        forward(run, 0, HARD, EASY)
        assert [history() is not None for history in held] == [True, True]
    gc.collect()
    assert [history() for history in held] == [None, None] and raised(run) == [2]
