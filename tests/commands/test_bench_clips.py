"""The bench's clips: what runs at each step, when plans are made, and the plot."""

import itertools
import math
from dataclasses import asdict

import pytest
import torch

from winnow_attention.cli.bench import contenders, inputs, kept_plan, labels, plot
from winnow_attention.cli.bench.clips import ClipBench
from winnow_attention.cli.bench.contenders import CONTENDERS, Contender
from winnow_attention.cli.bench.results import ClipRow, ClipTable
from winnow_attention.cli.bench.schedule import Steps, dense_steps
from winnow_attention.demo import model

CPU, GRID = torch.device("cpu"), (2, 3, 4)
sdpa = CONTENDERS["sdpa"].start()


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.setattr(inputs, "CPU_GRID", GRID)
    return ClipBench(CPU, "fp16", seeds=2)


@pytest.fixture
def log(monkeypatch):
    """Each call of a contender, as a name, or for a preset as (whether it planned, its error limit)."""
    calls, made, real_plan = [], [], contenders.Sparsity.plan

    def plan(self, q, k, v, **conditions):
        made.append(self)
        return real_plan(self, q, k, v, **conditions)

    def attention(q, k, v, sparsity, **options):
        calls.append(("plan" if made else "reuse", sparsity.sparsity.error_limit))
        made.clear()
        return v

    monkeypatch.setattr(contenders.Sparsity, "plan", plan)
    monkeypatch.setattr(kept_plan, "attention", attention)
    for name in ("sdpa", "int8", "core"):
        spy = Contender(name, name, lambda name=name: lambda q, k, v: calls.append(name) or v)
        monkeypatch.setitem(CONTENDERS, name, spy)
    return calls


def last_clip(log, steps):
    """What ran at each step, which must be the same in every layer."""
    calls = log[-steps * model.LAYERS :]
    by_step = calls[:: model.LAYERS]
    assert calls == [call for call in by_step for _ in range(model.LAYERS)]
    return by_step


@pytest.mark.parametrize(
    ("start", "expected"), [(None, [4, 1, 1]), (0, [0, 0, 0]), (0.1, [2, 1, 1]), (0.2, [4, 2, 1]), (0.25, [5, 2, 1])]
)
def test_a_step_is_dense_while_its_share_is_below_the_start(start, expected):
    assert [dense_steps(steps, start) for steps in (20, 6, 4)] == expected


def test_a_seed_gives_the_same_clip_in_a_batch_as_alone():
    toy = model.load_toy(CPU)
    alone = torch.stack([model.sample(toy, GRID, seed, steps=2) for seed in (3, 5)])
    torch.testing.assert_close(model.sample_batch(toy, GRID, (3, 5), steps=2), alone, atol=1e-3, rtol=0)


def test_seeds_share_a_call_in_the_chosen_dtype_and_each_has_its_own_psnr(bench):
    seen = set()

    def spoil_second(q, k, v):
        seen.add((len(q), q.dtype))
        return torch.cat([sdpa(q, k, v)[:1], v[1:]])

    (row,) = bench.measure([Contender("trial", "Trial", lambda: spoil_second)], Steps(3), 1).rows
    assert seen == {(2, torch.float16)}
    assert row.psnr_by_seed[0] == math.inf
    assert row.psnr_by_seed[1] < 40


def test_psnr_is_the_mean_of_the_seeds_decibels(bench):
    (row,) = bench.measure([Contender("trial", "Trial", lambda: lambda q, k, v: v)], Steps(3), 1).rows
    assert row.psnr == pytest.approx(sum(row.psnr_by_seed) / 2)


PLAN, REUSE, EARLY_PLAN, EARLY_REUSE = ("plan", 0.2), ("reuse", 0.2), ("plan", 0.05), ("reuse", 0.05)


@pytest.mark.parametrize(
    ("name", "steps", "dense", "limits", "expected"),
    [
        ("core", Steps(3), 1, [0.05], ["sdpa", "core", "core"]),
        ("balanced", Steps(6), 1, [], ["int8", PLAN, REUSE, REUSE, REUSE, PLAN]),
        ("balanced", Steps(4, split=2), 1, [], ["int8", PLAN, PLAN, REUSE]),
        ("balanced", Steps(5), 2, [0.05], [EARLY_PLAN, EARLY_REUSE, REUSE, REUSE, PLAN]),
        ("balanced", Steps(4, split=2), 3, [0.05], [EARLY_PLAN, EARLY_REUSE, EARLY_PLAN, REUSE]),
    ],
)
def test_each_layer_follows_the_schedule_with_its_own_plans(bench, log, name, steps, dense, limits, expected):
    bench.measure([CONTENDERS[name]], steps, dense, limits)
    assert last_clip(log, steps.total) == expected


def test_the_dense_clips_are_sampled_once_for_all_starts_and_splits(bench, log):
    bench.measure([CONTENDERS["sdpa"]], Steps(4), 1)
    assert last_clip(log, 4) == ["sdpa"] * 4
    log.clear()
    bench.measure([CONTENDERS["sdpa"]], Steps(4, split=2), 0)
    assert log == []


def test_labels_of_crowded_points_cover_nothing_and_stay_inside():
    area = labels.Box(0, 0, 600, 400)
    points = [(590, 10), (300, 200), (302, 204), (296, 198), (310, 200), (300, 200)]
    boxes = labels.place(points, [(150, 16)] * len(points), [((350, 0), (350, 400))], area)
    marks = [labels.Box(x - 5, y - 5, x + 5, y + 5) for x, y in points] + [labels.Box(349, 0, 351, 400)]
    assert all(0 <= box.left < box.right <= 600 and 0 <= box.top < box.bottom <= 400 for box in boxes)
    assert not any(a.overlaps(b) for a, b in [*itertools.combinations(boxes, 2), *itertools.product(boxes, marks)])


def results(*tables):
    return {"machine": {"device": "H100", "kernels": True, "proxy": False}, "clips": [asdict(t) for t in tables]}


def test_the_plot_shows_the_judged_tables_presets_and_rivals_in_their_places(monkeypatch, tmp_path):
    written = {}
    monkeypatch.setattr(plot._Canvas, "text", lambda self, at, text, *style: written.update({text: at}))
    rows = [ClipRow("sdpa", None, 300), ClipRow("balanced", 38, 100), ClipRow("balanced", 37, 90, early_limit=0.05)]
    rows += [ClipRow("core", 29, 200), ClipRow("sage", failure="not installed")]
    short = ClipTable(GRID, 6, 1, 4, "bf16", [ClipRow("high", 47, 50)])
    plot.save_plot(results(short, ClipTable(GRID, 20, 4, 4, "bf16", rows)), tmp_path / "plot.png")

    ours, theirs = (text for text in written if text.endswith(" dB"))
    assert (ours, theirs) == ("Winnow balanced, 38.0 dB", "ComfyUI's sparse node, 29.0 dB")
    assert all(a < b for a, b in zip(written[ours], written[theirs], strict=True))  # left of it, and above
    assert "H100, bf16" in written


@pytest.mark.parametrize(
    ("tables", "cure"), [([], "--clips"), ([ClipTable(GRID, 6, 1, 4, "bf16", [ClipRow("sdpa", None, 9)])], "--only")]
)
def test_a_plot_of_nothing_is_refused_with_the_cure(tmp_path, tables, cure):
    with pytest.raises(ValueError, match=cure):
        plot.save_plot(results(*tables), tmp_path / "plot.png")
