"""patch_diffusers on single forwards of diffusers' own transformers."""

import threading

import diffusers
import pytest
import torch
from diffusers.models import attention_dispatch
from diffusers.models.transformers import transformer_flux2
from hypothesis import given, settings
from hypothesis import strategies as st
from manual_examples import OTHER_MODEL, run_example
from numerics import DEVICE, error
from tiny_diffusers import (
    CASES,
    CLOSE,
    EVERY_BLOCK,
    LAYERS,
    SPARSE,
    TEXT,
    build,
    flux2,
    flux_kontext,
    hunyuan_video,
    ltx,
    ltx2_with_a_guide,
    minimax_h3,
    noise,
    pipeline,
    positions,
    sparse_calls,
    tensor,
    wan,
)

from winnow_attention import Family, patch_diffusers
from winnow_attention.diffusers_adapter.families import FAMILIES
from winnow_attention.diffusers_adapter.layout import Tokens
from winnow_attention.kernels.spec.spans import merged
from winnow_attention.sampling.causes import Cause


def test_every_known_transformer_has_a_case():
    assert {type(make().model).__name__ for make in CASES} == set(FAMILIES)


@pytest.mark.parametrize("make", CASES)
def test_keeping_every_block_equals_the_unpatched_model(make):
    case = make()
    dense = case()
    with patch_diffusers(case.model, **EVERY_BLOCK) as patch:
        assert error(case(), dense) < CLOSE
    assert [call.density for call in patch.record.entries] == [pytest.approx(1)] * case.calls


@pytest.mark.parametrize("make", CASES)
def test_only_the_main_attention_is_sparse_its_plans_are_reused_and_removal_is_exact(make):
    case = make()
    dense, keys = case(), list(case.model.state_dict())
    later = case.inputs["timestep"] * (1.0005 if "position_ids" in case.inputs else 0.9)  # MiniMax-H3's rise
    with patch_diffusers(case.model, **SPARSE) as patch:
        assert not torch.equal(case(), dense)
        case(timestep=later)
    calls = patch.record.entries
    assert calls == sparse_calls(patch) and {call.layer for call in calls} == set(range(LAYERS))
    assert [(call.step, call.planned) for call in calls] == [(0, True)] * case.calls + [(1, False)] * case.calls
    assert {call.token_layout for call in calls} == {case.layout}
    assert {call.protected for call in calls} == {merged(span[:2] for span in case.layout.spans)}
    assert all(call.density < 0.9 and call.error > 0 for call in calls)
    assert torch.equal(case(), dense) and list(case.model.state_dict()) == keys
    assert not any("forward" in vars(module) for module in case.model.modules())


@pytest.mark.parametrize(
    "make",
    [
        hunyuan_video,  # its attention is diffusers' general class, which torch.compile treats apart
        *(
            pytest.param(make, marks=pytest.mark.exhaustive)
            for make in (ltx, ltx2_with_a_guide, flux_kontext, flux2, minimax_h3)
        ),
    ],
)
def test_each_family_compiles_without_a_graph_break(make):
    torch.compiler.reset()
    case = make()
    with patch_diffusers(case.model, **SPARSE):
        eager = case()
    with patch_diffusers(case.model, **SPARSE) as patch:
        case.model.compile(backend="eager", fullgraph=True)
        assert error(case(), eager) < CLOSE
    assert [call.token_layout for call in sparse_calls(patch)] == [case.layout] * LAYERS


def test_masked_text_has_no_effect_on_sparse_attention():
    case = hunyuan_video()
    padded, reworded = (case.inputs["encoder_hidden_states"].clone() for _ in range(2))
    padded[:, 4:], reworded[:, :4] = 3, 3
    with patch_diffusers(case.model, **EVERY_BLOCK):
        assert error(case(encoder_hidden_states=padded), case()) < CLOSE
        assert error(case(encoder_hidden_states=reworded), case()) > CLOSE


@pytest.mark.parametrize("make", [wan, flux_kontext])
def test_the_window_method_gets_the_grid(make):
    case = make()
    with patch_diffusers(case.model, **SPARSE, method="window") as patch:
        case()
    assert len(sparse_calls(patch)) == LAYERS and patch.record.notes == []


def test_positional_arguments_are_read_as_keywords_are():
    case = ltx()
    names = "hidden_states", "encoder_hidden_states", "timestep", "encoder_attention_mask"
    with patch_diffusers(case.model, **SPARSE) as patch:
        case.model(*(case.inputs[name] for name in names), *case.layout.grid)
    assert [call.token_layout for call in sparse_calls(patch)] == [case.layout] * LAYERS


def test_a_short_clip_is_untouched_at_the_defaults_and_the_user_is_told():
    case = wan()
    dense = case()
    with pytest.warns(RuntimeWarning, match="240 tokens, too few"), patch_diffusers(case.model) as patch:
        assert patch.report() == "The transformer has not run since it was patched."
        assert torch.equal(case(), dense)
    assert "Unchanged" in patch.report()


def test_another_backend_keeps_the_calls_that_are_not_sparse(monkeypatch):
    case, lengths = wan(), []

    def sage(query, key, value, **options):
        lengths.append(key.shape[1])
        return (torch.einsum("bqhd,bkhd->bhqk", query, key).softmax(3) @ value.transpose(1, 2)).transpose(1, 2)

    name = attention_dispatch.AttentionBackendName.SAGE
    monkeypatch.setitem(attention_dispatch._AttentionBackendRegistry._backends, name, sage)
    for processor in case.model.attn_processors.values():
        processor._attention_backend = name
    with patch_diffusers(case.model, **SPARSE, dense_layers=[-1]) as patch:
        case()
    assert lengths == [6, 240, 6]
    assert [call.why_dense for call in patch.record.entries] == [None, Cause.IN_DENSE_LAYERS]
    assert {processor._attention_backend for processor in case.model.attn_processors.values()} == {name}


def test_a_shared_processor_keeps_its_backend_while_another_thread_is_in_attention():
    case, seen = wan(), []
    processor = case.model.blocks[0].attn1.processor
    processor._attention_backend = name = attention_dispatch.AttentionBackendName._NATIVE_MATH
    case.model.set_attn_processor(processor)

    def look_from_another_thread(*arguments):
        thread = threading.Thread(target=lambda: seen.append(case.model.blocks[0].attn2.processor._attention_backend))
        thread.start()
        thread.join()

    case.model.blocks[0].attn1.to_q.register_forward_hook(look_from_another_thread)
    with patch_diffusers(case.model, **SPARSE) as patch:
        case()
    assert seen == [name] and len(sparse_calls(patch)) == LAYERS
    assert set(case.model.attn_processors.values()) == {processor}


@pytest.mark.parametrize("inputs", [SPARSE, EVERY_BLOCK], ids=["sparse", "every block"])
def test_kleins_cached_reference_keys_are_kept_and_the_picture_is_sparse(inputs):
    case = flux2()
    case.model.transformer_blocks[0].attn.set_processor(transformer_flux2.Flux2KVAttnProcessor())
    case.model.single_transformer_blocks[0].attn.set_processor(transformer_flux2.Flux2KVParallelSelfAttnProcessor())
    picture = positions([0], range(12), range(20), [0])
    first = {"img_ids": torch.cat([positions([10], range(3), range(4), [0]), picture]), "num_ref_tokens": 12}

    def two_steps():
        out, cache = case.model(**case.inputs | first, kv_cache_mode="extract", return_dict=False)
        later = {"hidden_states": out, "timestep": tensor([0.5]), "img_ids": picture}
        return case(**later, kv_cache_mode="cached", kv_cache=cache)

    dense = two_steps()
    with patch_diffusers(case.model, **inputs) as patch:
        assert (error(two_steps(), dense) < CLOSE) == (inputs is EVERY_BLOCK)
    kept = (0, TEXT), (TEXT + 240, TEXT + 252)
    assert [(call.step, call.protected) for call in sparse_calls(patch)] == [(0, kept)] * 2 + [(1, kept)] * 2
    assert patch.record.notes == []


def cogvideox_pipeline():
    size = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": LAYERS, "time_embed_dim": 8}
    clip = {"sample_height": 16, "sample_width": 20, "sample_frames": 9, "max_text_seq_length": TEXT}
    model = build("CogVideoXTransformer3DModel", **size, **clip, in_channels=4, out_channels=4, text_embed_dim=8)
    return pipeline("CogVideoXPipeline", diffusers.CogVideoXDDIMScheduler(), transformer=model)


def test_the_manuals_description_of_an_unknown_model_makes_it_sparse_with_its_text_kept():
    pipe = cogvideox_pipeline()
    patch = run_example(OTHER_MODEL, pipe=pipe, patch_diffusers=patch_diffusers)["patch"]
    pipe(prompt_embeds=noise(1, TEXT, 8), guidance_scale=1, num_inference_steps=3, output_type="latent")
    found = [(call.step, call.protected, call.token_layout.grid) for call in sparse_calls(patch)]
    assert found == [(step, ((0, TEXT),), (3, 8, 10)) for step in range(3) for _ in range(LAYERS)]
    assert patch.report().startswith("CogVideoX")


def test_a_description_with_the_wrong_tokens_changes_nothing_and_says_so():
    case = wan()
    dense, family = case(), Family("Wan", ["blocks"], "attn1", lambda config, inputs: Tokens([[(None, 7)]]))
    with pytest.warns(RuntimeWarning, match="Family describes"), patch_diffusers(case.model, family=family, **SPARSE):
        assert torch.equal(case(), dense)


@pytest.mark.parametrize(("stacks", "attention"), [(["layers"], "attn1"), (["blocks"], "attn"), (["blocks"], "ffn")])
def test_a_description_that_does_not_fit_the_model_is_refused(stacks, attention):
    model = wan().model
    with pytest.raises(ValueError, match="does not fit"):
        patch_diffusers(model, family=Family("Wan", stacks, attention, None))
    assert not model._forward_pre_hooks


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast_gives_winnow_the_precision_that_sdpa_would_have_had():
    case = flux_kontext()
    with torch.autocast(DEVICE, torch.bfloat16):
        dense = case()
        with patch_diffusers(case.model, **EVERY_BLOCK) as patch:
            assert error(case(), dense) < 0.02
    assert len(sparse_calls(patch)) == LAYERS


def test_training_runs_dense_and_says_so():
    case = wan()
    with torch.enable_grad():
        dense = case()
        with pytest.warns(RuntimeWarning, match="no gradients"), patch_diffusers(case.model, **SPARSE):
            out = case()
        out.sum().backward()
    assert torch.equal(out, dense) and case.model.blocks[0].attn1.to_q.weight.grad.any()


def test_a_processor_that_never_calls_sdpa_is_reported():
    case = wan()

    class Skipping:
        def __call__(self, attention, hidden_states, *others, **options):
            return hidden_states

    with pytest.warns(RuntimeWarning, match="No attention call reached"), patch_diffusers(case.model, **SPARSE):
        case.model.set_attn_processor(Skipping())
        case()


def test_inputs_that_winnow_cannot_read_raise_the_models_own_error():
    case = ltx()
    with patch_diffusers(case.model, **SPARSE), pytest.warns(RuntimeWarning, match="could not read"):
        with pytest.raises(TypeError, match="arange"):
            case(num_frames=None)


def test_patching_again_replaces_the_earlier_patch():
    case = wan()
    dense = case()
    first, second = patch_diffusers(case.model, **SPARSE), patch_diffusers(case.model, **EVERY_BLOCK)
    first.remove()
    case()
    second.remove()
    assert first.record is None and len(second.record.entries) == LAYERS
    assert torch.equal(case(), dense)


def test_removal_leaves_a_later_hook_on_the_same_attention_working():
    case = wan()
    dense, patch = case(), patch_diffusers(case.model, **SPARSE)
    plain = wan()
    for model in (case.model, plain.model):
        hook = diffusers.hooks.layer_skip.AttentionProcessorSkipHook(lambda module, states, *rest: states * 0)
        diffusers.hooks.HookRegistry.check_if_exists_or_initialize(model.blocks[0].attn1).register_hook(hook, "skip")
    patch.remove()
    assert torch.equal(case(), plain()) and not torch.equal(case(), dense)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"quality": "best"}, "quality cannot be 'best'"),
        ({"qualty": "high"}, "qualty"),
        ({"density": 2, "quality": "high"}, "density is 2"),
        ({"dense_layers": [0.5]}, "dense_layers.*'0-2, 7, -1'"),
    ],
)
def test_a_bad_input_is_refused_and_the_model_is_left_alone(inputs, message):
    model = wan().model
    with pytest.raises((TypeError, ValueError), match=message):
        patch_diffusers(model, **inputs)
    assert not model._forward_pre_hooks


@pytest.mark.parametrize("target", [torch.nn.Linear(1, 1), None, "Wan-AI/Wan2.1"])
def test_an_unknown_model_is_refused_with_the_known_ones(target):
    with pytest.raises(TypeError, match=f"cannot patch a {type(target).__name__}.*WanTransformer3DModel"):
        patch_diffusers(target)


PARTS = st.tuples(st.sampled_from([None, "text", "audio", "reference"]), st.integers(0, 9))


@settings(max_examples=30)
@given(st.lists(st.lists(PARTS, max_size=3), min_size=1, max_size=2), st.integers(1, 4))
def test_spans_follow_their_tokens_through_ulysses(streams, ranks):
    kinds = [[kind for kind, count in stream for _ in range(count)] for stream in streams]
    shards = [torch.arange(len(stream)).tensor_split(ranks) for stream in kinds]
    due = [kinds[stream][at] for rank in range(ranks) for stream in range(len(kinds)) for at in shards[stream][rank]]
    found = [None] * len(due)
    for start, stop, kind in Tokens(streams, None).layout(ranks).spans:
        found[start:stop] = [kind] * (stop - start)
    assert found == due
