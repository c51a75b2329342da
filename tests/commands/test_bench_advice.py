"""The recommendation that ends `winnow bench CAPTURE`, from measurements whose answer is known."""

from types import SimpleNamespace

import pytest

from winnow_attention.cli.bench.advice import recommend
from winnow_attention.cli.bench.inputs import Shape
from winnow_attention.cli.bench.measure import Row
from winnow_attention.sampling.int8_speed import CPU, GEFORCE, HOPPER
from winnow_attention.sampling.settings import NodeInputs, Settings

USUAL = {"sdpa": (100, 0.002), "auto": (50, 0.02), "int8": (70, 0.01), "fp8": (50, 0.04)}
USUAL |= {"draft": (10, 0.12), "balanced": (15, 0.06), "high": (25, 0.04)}  # milliseconds, detail error


def table(tokens=32760, model="Wan", may_quantize=True, **changes):
    rows = [
        Row(name, failure="out of memory") if figures is None else Row(name, figures[0], detail_error=figures[1])
        for name, figures in (USUAL | changes).items()
    ]
    shape = Shape(1, tokens, 12, 128)
    return SimpleNamespace(model=model, shape=shape, kv_len=tokens, may_quantize=may_quantize, rows=rows)


@pytest.mark.parametrize(
    ("changes", "due"),
    [
        ({}, {"quality": "balanced", "precision": "auto"}),
        ({"draft": (10, 0.02)}, {"quality": "draft", "precision": "auto"}),
        ({"balanced": (15, 0.2)}, {"quality": "high", "precision": "auto"}),
        (dict.fromkeys(("draft", "balanced", "high"), (49, 0.01)), {"sparsity": False, "precision": "auto"}),
        ({"auto": (50, 0.2)}, {"quality": "balanced", "precision": "int8"}),
        ({"auto": (50, 0.2), "int8": (70, 0.2)}, {"quality": "balanced", "precision": "16-bit"}),
        ({"fp8": (30, 0.02)}, {"quality": "balanced", "precision": "fp8"}),
        ({"fp8": (30, 0.02), "may_quantize": False}, {"quality": "balanced", "precision": "auto"}),
    ],
)
def test_the_recommendation_follows_the_measurements_and_the_node_accepts_it(changes, due):
    advice = recommend([table(**changes)], GEFORCE)
    assert advice.inputs == due
    assert (Settings.from_inputs(NodeInputs(**advice.inputs)).sparsity is not None) == ("quality" in due)


def test_a_short_clip_gets_no_min_tokens_of_its_own_which_a_shorter_prompt_would_fall_under():
    advice = recommend([table(tokens=1000)], GEFORCE)
    assert "min_tokens" not in advice.text and f"nothing under {NodeInputs.min_tokens:,} tokens" in advice.text


@pytest.mark.parametrize(
    ("tokens", "gpu", "is_dense"), [(14000, GEFORCE, True), (16000, GEFORCE, False), (16000, HOPPER, True)]
)
def test_it_says_when_the_node_would_leave_so_few_heads_dense(tokens, gpu, is_dense):
    assert ("skips nothing" in recommend([table(tokens)], gpu).text) == is_dense


def test_times_on_the_cpu_are_neither_used_nor_quoted():
    advice = recommend([table(balanced=(900, 0.06), fp8=(1, 0.02))], CPU)
    assert advice.inputs == {"quality": "balanced", "precision": "auto"}
    assert "as fast" not in advice.text


@pytest.mark.parametrize(
    ("tables", "said"), [([table(), table(model="Flux")], "Flux and Wan"), ([table(), table(high=None)], "for high")]
)
def test_captures_that_cannot_be_summed_up_get_a_reason_and_no_settings(tables, said):
    advice = recommend(tables, GEFORCE)
    assert advice.inputs == {}
    assert said in advice.text
