"""Tiny models give the same clip in pieces and whole, for every class, kind of weight and way of sampling."""

from operator import attrgetter

import pytest
import torch
import weight_kinds
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from split_models import DENSE, MODELS, both_ways, clip_of, loaded
from tiny_models import WAN
from tiny_sampling import Tiny, tiny_of
from tiny_workflows import SCAIL, WORKFLOWS, ltx_guided
from workflow_parts import with_context_windows

from winnow_attention.kernels.pipeline import attend
from winnow_attention.sampling.record import Route

SPLIT = {name: workflow for name, workflow in WORKFLOWS.items() if name.startswith(("Wan", "LTX", "MiniMax"))}
SPLIT["Wan Causal"] = SPLIT["Wan Camera"]._replace(model=("WAN21_CausalAR_T2V", WAN))
SPLIT["Wan SCAIL 2"] = SPLIT["Wan SCAIL"]._replace(model=("WAN21_SCAIL2", SCAIL | {"model_type": "scail2"}))
pytestmark = pytest.mark.usefixtures("small_pieces")


@pytest.fixture
def rounding(tensor_options):
    return 1e-4 if tensor_options["dtype"] is torch.float32 else 0.01


@pytest.mark.parametrize("name", SPLIT)
def test_every_class_gives_the_same_clip_and_the_same_record(name, tensor_options, rounding, small_pieces):
    error, in_pieces, whole = both_ways(Tiny(SPLIT[name], tensor_options["dtype"]))
    assert error < rounding
    assert (in_pieces.saved_vram.whole, whole.saved_vram) == ((), None)
    assert {"self-attention", "MLP"} <= small_pieces
    facts = attrgetter("layer", "tokens", "token_layout", "why_dense", "path")
    assert list(map(facts, in_pieces.entries)) == list(map(facts, whole.entries))


@pytest.mark.parametrize("family", MODELS)
@settings(max_examples=8, phases=[Phase.generate])
@given(
    grid=st.tuples(st.integers(3, 5), st.integers(6, 8), st.integers(6, 9)),
    batch=st.integers(1, 2),
    negative=st.sampled_from([None, 13, 7]),
    windows=st.booleans(),
    kind=st.sampled_from(weight_kinds.KINDS),
    lora=st.booleans(),
    offloaded=st.booleans(),
)
def test_any_clip_is_the_same_in_pieces(family, tensor_options, grid, batch, negative, windows, kind, lora, offloaded):
    windows &= family != "H3" and batch == 1  # ComfyUI 0.30 has windows for neither.
    inputs = clip_of(family, *grid, batch)
    tiny = loaded(family, tensor_options["dtype"], inputs, kind, lora=lora, offloaded=offloaded)
    model = with_context_windows(tiny.model) if windows else tiny.model
    error, record, _ = both_ways(tiny, model, negative=13 if negative and family == "LTX-Video" else negative)
    assert error < 0.01  # A last bit can tip the rounding of an 8-bit input.
    assert record.saved_vram.whole == ()


@pytest.mark.parametrize("family", ["H3", "Wan"])
@pytest.mark.parametrize("kind", weight_kinds.KINDS)
@pytest.mark.parametrize("offloaded", [False, True], ids=["resident", "offloaded"])
def test_each_kind_of_weight_with_a_lora_is_split_by_heads(family, kind, offloaded, tensor_options, monkeypatch):
    from winnow_attention.patches.pieces import by_heads

    parts, with_rows = [], by_heads.with_rows
    monkeypatch.setattr(by_heads, "with_rows", lambda *args: parts.append(with_rows(*args)) or parts[-1])
    tiny = loaded(family, tensor_options["dtype"], clip_of(family, 3, 6, 7), kind, lora=True, offloaded=offloaded)
    error, record, _ = both_ways(tiny)
    assert (error < 0.01, record.saved_vram.whole) == (True, ())
    assert parts and None not in parts


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("kind", ["plain", "int8", "gguf"])
def test_an_offloaded_weight_is_fetched_as_often_as_without_pieces(family, kind, tensor_options):
    tiny = loaded(family, tensor_options["dtype"], clip_of(family, 3, 6, 7), kind, offloaded=True)
    fetches = weight_kinds.count_fetches(tiny.model)

    def in_a_later_step(save_vram):
        """The first step of a pass also checks each kind of module."""
        counts = []
        for steps in (1, 2):
            fetches.clear()
            tiny.sample(tiny.patch(**DENSE, save_vram=save_vram), steps=steps)
            counts.append(fetches.copy())
        return counts[1] - counts[0]

    whole = in_a_later_step(False)
    assert set(whole.values()) == {1}
    assert in_a_later_step(True) == whole


def test_ltx_2_with_gates_a_weak_guide_and_a_timestep_for_each_token(tensor_options, rounding, small_pieces):
    error, record, _ = both_ways(loaded("LTX-2", tensor_options["dtype"], ltx_guided(strength=0.7, audio=True)))
    assert (error < rounding, record.saved_vram.whole) == (True, ())
    assert {
        "rotary table",
        "timestep embedding",
        "modulation",
        "last layer",
        "attention from audio to video",
    } <= small_pieces


@pytest.mark.parametrize("name", ["MiniMax-H3, references", "Wan Phantom"])
def test_sparse_calls_plan_and_audit_as_whole_ones_do(name, tensor_options):
    from winnow_attention.nodes import WinnowEmphasis

    tiny = tiny_of(name, tensor_options["dtype"])
    emphasised = WinnowEmphasis.execute(tiny.model, text=1.0, audio=0.0, reference=-1.0)[0]
    inputs = {"density": 0.3, "error_limit": 0.2, "dense_layers": "1"}
    error, in_pieces, whole = both_ways(tiny, emphasised, inputs, steps=3, negative=9)
    assert error < 0.01
    calls = [record.on(Route.SPARSE) for record in (in_pieces, whole)]
    assert any(call.planned for call in calls[1]) and not all(call.planned for call in calls[1])
    facts = attrgetter("planned", "heads", "protected", "emphasised")
    for ours, due in zip(*calls, strict=True):
        assert facts(ours) == facts(due)
        assert (ours.density, ours.worst_error) == pytest.approx((due.density, due.worst_error), rel=0.05)
        assert (ours.item_densities, ours.item_errors) == (pytest.approx([ours.density]), pytest.approx([ours.error]))
        assert ours.seconds > 0


def test_each_piece_of_each_layer_and_condition_gets_its_own_guard_history_back(tensor_options, replace_work):
    given, made, run = [], [], attend.run

    def watched(call):
        result = run(call)
        if call.sparsity is not None:
            given.append(None if call.history is None else str(call.history.tolist()))
            made.append(str(result.stats.history.tolist()))
            assert call.q.shape[1] == 1
        return result

    replace_work(attend, "run", watched)
    tiny = tiny_of("MiniMax-H3, references", tensor_options["dtype"])
    # Each head rounds in its own way, so no two histories are alike.
    tiny.sample(tiny.patch(precision="int8", density=0.3, error_limit=0.2), steps=2, negative=9)
    first_step = made[: len(made) // 2]
    assert len(set(first_step)) == len(first_step) >= 4
    assert given == [None] * len(first_step) + first_step
