"""The advice never asks for what is set already, cannot be set, or would do harm."""

import random
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_passes import CLOSE, a_pass, answers, compared, dense, sparse, timed, too_short

from winnow_attention.kernels.spec.sparsity import METHODS, preset
from winnow_attention.report.advice import CACHED_STEPS, RTX_30
from winnow_attention.report.closeness import GRADES
from winnow_attention.report.python import report_text, report_warnings
from winnow_attention.sampling.causes import Cause
from winnow_attention.sampling.record import Route, RunRecord
from winnow_attention.sampling.schedule import Schedule
from winnow_attention.sampling.settings import PRECISIONS, QUALITIES, NodeInputs, Settings, ignored_inputs
from winnow_attention.sampling.tokens import TokenLayout

LAYERS = 2
CHOICES = {
    "sparsity": [True] * 5 + [False],
    "precision": PRECISIONS,
    "quality": QUALITIES,
    "method": METHODS,
    "density": [0.001, 0.03, 0.15, 0.4, 1],
    "error_limit": [0, 0.05, 0.5],
    "start_percent": [0, 0, 0, 0.2, 0.5],
    "end_percent": [1, 1, 1, 0.5],
    "dense_steps": [""] * 5 + ["0", "0--1"],
    "dense_layers": [""] * 5 + ["0", "0--1"],
    "min_tokens": [0, 0, NodeInputs.min_tokens, NodeInputs.min_tokens, 50_000],
}
FACTS = {
    "seconds": [1, 1000],
    "offloaded": [0, 0.4],
    "capability": [None, RTX_30, (8, 9)],
    "has_float_weights": [False, True],
    "can_add_step_cache": [False, True],
}
CALLS = {"seconds": [1, 1, 80], "error": [0.01, CLOSE, 1], "eight_bits": [False, True]}
INPUTS = st.builds(NodeInputs, **{name: st.sampled_from(values) for name, values in CHOICES.items()})


def calls_of(inputs, steps, tokens, eight_bits=False, **of_sparse):
    """The calls of a pass over this range of steps. With `eight_bits`, the kernels take the dense ones."""
    resolved = Settings.from_inputs(inputs)
    sigmas = [1 - step / steps.stop for step in (*steps, steps.stop)]
    schedule = Schedule(resolved, sigmas, lambda percent: 1 - percent)
    for step, why in map(schedule.advance, sigmas[:-1]):
        for layer in range(LAYERS):
            causes = {
                Cause.SPARSITY_OFF: not inputs.sparsity,
                Cause.UNDER_MIN_TOKENS: tokens < resolved.min_tokens,
                why: why,
                Cause.IN_DENSE_LAYERS: resolved.dense_layers.includes(layer, LAYERS),
            }
            place = {"step": step, "layer": layer, "tokens": tokens}
            if (cause := next(filter(causes.get, causes), None)) is None:
                yield sparse(density=resolved.sparsity.density, **place, **of_sparse)
            elif eight_bits and inputs.precision != "16-bit":
                yield replace(sparse(**place, **of_sparse), path=Route.DENSE, why_dense=cause, density=None, error=None)
            else:
                yield dense(cause, **place)


def computed(inputs, steps, tokens):
    """The share of attention that is computed, at the least."""
    densities = [call.density or 1 for call in calls_of(inputs, steps, tokens)]
    return sum(densities) / len(densities)


def test_advice_can_be_followed_and_changes_the_pass_the_way_that_it_is_meant_to():
    """Hypothesis prefers simple settings, under which most advice never comes up. So these are drawn evenly."""
    choose, advised = random.Random(0).choice, set()
    for _ in range(4000):
        inputs, facts, calls = ({name: choose(some[name]) for name in some} for some in (CHOICES, FACTS, CALLS))
        size = choose([range(1), range(4), range(6, 8), range(8), range(CACHED_STEPS)]), choose([1000, 32760, 32760])
        measured = choose([None, 20, 30, 50]), choose([None, None, 0.5, 1e5])
        advised |= checked_advice(NodeInputs(**inputs), facts, *size, calls, *measured)
    assert advised == CHOICES.keys() - {"min_tokens"}


def checked_advice(inputs, facts, steps, tokens, of_calls, psnr, reference):
    """Returns the names of the inputs that it changes."""
    calls = list(calls_of(inputs, steps, tokens, **of_calls))
    one = timed(a_pass(*calls, steps=len(steps), inputs=vars(inputs), sampler=facts), reference)
    one = one if psnr is None else compared(one, psnr)
    text, tone = " ".join(advice.text for advice in one.advice), one.grade and one.grade.tone
    directions = set()
    for advice in one.advice:
        after = replace(inputs, **advice.changes)
        Settings.from_inputs(after)  # which refuses what cannot be set
        assert all(name in advice.text for name in advice.changes)
        assert not advice.changes.keys() & {"min_tokens", *ignored_inputs(vars(after))}
        named = {name for name in vars(inputs) if name in advice.text} - {"min_tokens"}
        assert named == advice.changes.keys()
        if not advice.changes:
            continue
        assert getattr(inputs, first := next(iter(advice.changes))) != advice.changes[first]
        change = computed(after, steps, tokens) - computed(inputs, steps, tokens)
        # clustered is closer than the other methods even at its presets' lower densities.
        directions.add(True if "method" in advice.changes else change > 0 if change else None)
        if advice.is_warning:  # the pass skipped nothing, and this lifts one of the causes
            assert [call.why_dense for call in calls_of(after, steps, tokens)] != [call.why_dense for call in calls]
        elif advice.changes.keys() - {"precision", "method"}:
            assert change or inputs.density == 1
            assert change > 0 or tone == "good" or not after.sparsity, "it would skip more of a clip that suffers"
            assert change < 0 or tone != "good" or one.speed.slower, "it would slow a clip that is close"
            assert "dense_steps" not in advice.changes or computed(after, steps, tokens) < 1
            if after.sparsity and change > 0:
                assert Settings.from_inputs(after).sparsity.limit <= Settings.from_inputs(inputs).sparsity.limit
    assert not {True, False} <= directions
    if inputs.method == "sla":
        assert not re.search("quality|density", text)
    if "INT8" in text:
        assert facts["capability"] == RTX_30 and facts["has_float_weights"]
    if "EasyCache" in text:
        assert facts["can_add_step_cache"] and len(steps) >= CACHED_STEPS and tone != "warning"
    if tone == "warning" or one.speed.slower:
        assert "Nothing needs changing" not in answers(one).get("What to try", "")
    return {name for advice in one.advice for name in advice.changes}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(INPUTS, st.sampled_from([0, 1000, 32760]), st.sampled_from([0.01, 1]), st.booleans())
def test_a_python_user_is_told_nothing_about_nodes(inputs, tokens, error, cross_attention_only):
    calls = list(calls_of(inputs, range(8), tokens, error=error)) if tokens else []
    if cross_attention_only:
        calls = [dense(Cause.CROSS_ATTENTION, token_layout=None)]
    record = RunRecord(8, calls, inputs=inputs)
    text = report_text(record, "Wan")
    assert text.startswith("Wan, ") and all(warning in text for warning in report_warnings(record))
    assert not re.search("node|ComfyUI|Winnow (Compare|Attention|Report)|bypass|block", text.replace("block_size", ""))


def test_sla_that_is_far_off_is_told_of_its_lora_and_never_that_nothing_needs_changing():
    one = compared(a_pass(sparse(seconds=30), inputs={"method": "sla"}), 16.6)
    assert "If yours was not, set method to clustered" in answers(one)["What to try"]


@pytest.mark.parametrize(("start", "due"), [(0, True), (0.2, False), (0.5, False)])
def test_dense_first_steps_are_suggested_only_where_they_were_sparse(start, due):
    calls = calls_of(NodeInputs(start_percent=start), range(20), 32760, error=1)
    said = answers(a_pass(*calls, steps=20, inputs={"start_percent": start}))["What to try"]
    assert "start_percent" not in said and ("set dense_steps to 0-3" in said) == due


def test_a_faster_quality_is_suggested_only_if_there_is_one_that_has_not_been_measured():
    def said(quality, tried=()):
        one = compared(a_pass(sparse(seconds=30), inputs={"quality": quality}), GRADES[0].min_psnr)
        return answers(replace(one, tried=tried))["What to try"]

    assert "try quality draft" in said("balanced") and "try quality balanced" in said("high")
    assert said("draft") == said("balanced", ("draft",)) == "What to try: Nothing needs changing."


@pytest.mark.parametrize("method", ["clustered", "window"])
def test_beyond_the_best_preset_the_methods_density_doubles_and_the_limit_stays(method):
    density, limit = preset("high", method)
    call = sparse(density=density / 2, error=1, token_layout=TokenLayout((), None))  # with a grid, window is replaced
    one = a_pass(call, inputs={"quality": "high", "method": method})
    due = f"set quality to custom, with density {round(2 * density, 2):g} and error_limit {limit:g}"
    assert due in answers(one)["What to try"]


@pytest.mark.parametrize(("density", "due"), [(0.3, "raise density to 0.6"), (0.35, "turn sparsity off")])
def test_the_density_is_never_raised_to_where_dense_attention_is_faster(density, due):
    one = a_pass(sparse(density=density, error=1), inputs={"quality": "custom", "density": density})
    assert due in answers(one)["What to try"]


@pytest.mark.parametrize(
    ("entry", "sampler", "said"),
    [
        (sparse(), {}, "goes to the model's other layers"),
        (sparse(), {"offloaded": 0.4}, "offloading: 40% of the model did not fit"),
        (sparse(), {"capability": RTX_30, "has_float_weights": True}, "from an INT8 checkpoint"),
        (sparse(), {"can_add_step_cache": True}, "At 20 steps, ComfyUI's EasyCache"),
        (dense(Cause.MOSTLY_REFERENCES), {}, "The references are all kept"),
        (dense(Cause.TOO_LITTLE_WORK), {}, "too quick to gain by skipping"),
        (too_short(1000), {}, "with a longer or larger clip"),
        (too_short(1000), {"has_context_windows": True}, "Each context window has 1,000 tokens"),
    ],
)
def test_the_advice_names_what_limits_the_gain(entry, sampler, said):
    assert said in " ".join(answers(a_pass(entry, steps=20, sampler=sampler)).values())


@pytest.mark.parametrize(
    ("call", "quality", "fix"),
    [
        ({}, "balanced", "try quality draft"),
        ({}, "draft", "turn sparsity off"),
        ({"tokens": 900}, "balanced", "turn sparsity off"),
        ({"path": Route.DENSE}, "balanced", "Set precision to 16-bit"),
    ],
)
def test_only_a_slower_pass_is_called_slower_with_the_fix_for_its_cause(call, quality, fix):
    def logged(seconds):
        return a_pass(sparse(seconds, 1, **call), inputs={"quality": quality}).log_line

    assert "slower" not in logged(0.5) + logged(1.05) and fix not in logged(0.5) + logged(1.05)
    assert "probably slower" in logged(1.5) and fix in logged(1.5)


def test_the_facts_behind_the_cures_come_from_the_real_model(toy):
    import torch
    from comfy_extras.nodes_easycache import EasyCacheNode

    from winnow_attention.patches.history import latest_report
    from winnow_attention.patches.reporting.sampler import _multiplies_integers

    def facts(model):
        toy.sample(toy.patch(model, sparsity=False), steps=1)
        return latest_report().passes[-1].usage.facts

    assert facts(toy.model).can_add_step_cache and facts(toy.model).has_float_weights
    assert not facts(EasyCacheNode.execute(toy.model, 0.2, 0.15, 0.95, False)[0]).can_add_step_cache
    layer = torch.nn.Linear(2, 2)
    for layer.quant_format in ("int8_tensorwise", "convrot_w4a4", "float8_e4m3fn", None):
        assert _multiplies_integers(layer) == (layer.quant_format in ("int8_tensorwise", "convrot_w4a4"))
