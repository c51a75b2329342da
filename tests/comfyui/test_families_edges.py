"""Families where shapes mislead: other nodes change the tokens, lengths coincide, or a class is not known."""

import pytest
import tiny_models
import torch
from tiny_sampling import SAME, SAME_ROW, Tiny, on_top, relative_error, tiny_of
from tiny_workflows import WORKFLOWS, Workflow, h3, h3_picture, plain

from winnow_attention.patches.families import FAMILIES, UNKNOWN, family_of
from winnow_attention.sampling.record import Route
from winnow_attention.sampling.tokens import Span, TokenLayout


@pytest.fixture
def dtype(tensor_options):
    return tensor_options["dtype"]


def varied(name, inputs, dtype):
    return Tiny(WORKFLOWS[name]._replace(inputs=inputs), dtype)


def test_packed_text_and_audio_stay_dense_and_their_keys_are_kept_with_a_long_references(dtype):
    video = (13, 60, 74) if torch.cuda.is_available() else (2, 60, 74)  # 1,110 tokens a frame: 14,430, or fewer
    inputs = h3(video, text=300, audio=207, extra=lambda draw: {"minimax_refs": [h3_picture(draw, 50, 80)]})
    tiny, shares = varied("MiniMax-H3, references", inputs, dtype), []

    def measure_share(below, backend, q, k, v, *args, **kwargs):
        """Gives each of 128 keys of the spans, their edges among them, a channel of v, which then shows its weight."""
        keys = [0, 299, 300, 1299, 1300, 1713, *range(7, 1714, 14)][:128]
        v = torch.zeros_like(v)
        v[:, :, keys, range(128)] = 1024  # well above the smallest numbers of float16
        sparse, dense = below(backend, q, k, v, *args, **kwargs), backend(q, k, v, *args, **kwargs)
        shares.append((sparse.float() / dense.float())[0, 1714:].unflatten(1, (-1, 128)).cpu())
        return sparse

    record, seen = tiny.run(density=0.1)
    assert len(record.entries) == 2
    for entry, call in zip(record.entries, seen, strict=True):
        assert entry.token_layout.spans == (
            Span(0, 300, "text"),
            Span(300, 1300, "reference"),
            Span(1300, 1714, "audio"),
        )
        assert (entry.path, entry.protected, entry.tokens) == (Route.SPARSE, ((0, 1714),), 1714 + video[0] * 1110)
        text, reference, audio, picture = call.row_errors().tensor_split([300, 1300, 1714])
        assert max(text.max(), audio.max()) < SAME_ROW and min(reference.median(), picture.median()) > 2 * SAME_ROW

    # A kept key has its dense weight times its row's own factor. Under `sla`, a skipped one has none.
    tiny.sample(on_top(tiny.patch(density=0.1, method="sla"), measure_share))
    assert (shares[0] / shares[0].median(dim=2, keepdim=True).values - 1).abs().max() < 0.1


def test_an_unknown_family_is_sparse_and_says_that_nothing_is_protected(dtype):
    tiny = Tiny(Workflow(None, ("AuraFlow", tiny_models.AURA_FLOW), "01", plain(4, 38, 46)), dtype)
    assert relative_error(tiny.sample(tiny.patch(density=1.0)), tiny.sample(tiny.model)) < SAME
    record, _ = tiny.run(density=0.1)
    assert record.family is None
    assert [(entry.path, entry.layer, entry.token_layout) for entry in record.entries] == [
        (Route.SPARSE, layer, TokenLayout()) for layer in (0, 1)
    ]
    assert any("nothing could be protected" in note for note in record.notes)


@pytest.mark.usefixtures("comfyui")
def test_a_node_packs_subclass_keeps_its_family_and_comfyuis_own_relatives_do_not():
    import importlib

    from comfy.ldm.chroma_radiance.model import ChromaRadiance
    from comfy.ldm.wan import model as wan

    def bare(cls):
        model = cls.__new__(cls)
        torch.nn.Module.__init__(model)
        return model

    for name, family in FAMILIES.items():
        if family.name in ("Qwen-Image 2.1", "Wan Animate 2", "Flux3", "Kandinsky 6"):  # newer than the tested ComfyUI
            continue
        module, _, cls = f"comfy.ldm.{name}".rpartition(".")
        assert family_of(bare(getattr(importlib.import_module(module), cls))) is family
    assert family_of(bare(type("Patched", (wan.WanModel,), {}))).name == "Wan"
    assert family_of(torch.compile(bare(wan.WanModel), backend="eager")).name == "Wan"
    assert family_of(bare(ChromaRadiance)) is UNKNOWN


def test_tokens_that_another_node_dropped_get_no_spans(dtype):
    def drop_tokens(inputs):
        return inputs | {"txt": inputs["txt"][:, 3:], "txt_ids": inputs["txt_ids"][:, 3:]}

    tiny = tiny_of("Flux", dtype)
    model = tiny.model.clone()
    model.set_model_patch(drop_tokens, "post_input")
    record, _ = tiny.run(model, density=0.1)
    assert [(entry.path, entry.token_layout, entry.protected) for entry in record.entries] == [
        (Route.SPARSE, TokenLayout(), ())
    ] * 3
    assert any("nothing could be protected" in note for note in record.notes)


def test_regrouped_tokens_are_not_taken_for_a_smaller_size_of_a_unet(dtype):
    def into_strips(*inputs_and_options):
        *qkv, _ = inputs_and_options
        return [x.reshape(4, -1, x.shape[2]) for x in qkv]

    tiny = varied("SDXL", plain(4, 32, 32), dtype)
    model = tiny.model.clone()
    model.set_model_attn1_patch(into_strips)
    model.set_model_attn1_output_patch(lambda out, _: out.reshape(1, -1, out.shape[2]))
    record, _ = tiny.run(model, density=0.5)
    assert [(entry.tokens, entry.token_layout) for entry in record.on(Route.SPARSE)][:2] == [(256, TokenLayout())] * 2


def test_a_unet_that_also_attends_along_time_gets_no_grid(dtype):
    def inputs(draw):
        picture = draw("reference", 1, 1, tiny_models.TEXT_DIM)
        return {"noise": draw("picture", 4, 4, 4, 4), "text": picture, "pooled_output": picture}

    record, _ = Tiny(Workflow("UNet", ("SVD_img2vid", tiny_models.SVD), "", inputs), dtype).run(min_tokens=99)
    # Four frames are as many as the tokens of the picture's smaller size.
    assert {(entry.tokens, entry.token_layout) for entry in record.entries if entry.token_layout} == {
        (16, TokenLayout()),
        (4, TokenLayout()),
    }


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("Wan Camera", plain(16, 2, 16, 16, text=128)),
        ("LTX-Video", plain(128, 2, 8, 8, text=128, extra=lambda _: {"attention_mask": torch.ones(1, 128).long()})),
    ],
    ids=["Wan's prompt", "LTX's prompt"],
)
def test_a_call_as_long_as_the_videos_own_is_never_sparse(dtype, name, inputs):
    record, _ = varied(name, inputs, dtype).run(density=0.1)
    assert record.entries
    assert not record.on(Route.SPARSE)


@pytest.mark.parametrize("name", ["SDXL", "SD3.5 Medium", "Flux", "Z-Image", "Wan VACE", "Cosmos Predict2", "LTX-2"])
def test_the_last_layer_is_known_from_the_first_step(dtype, name):
    tiny = tiny_of(name, dtype)
    record, _ = tiny.run(density=1.0, dense_layers="-1")
    layers = [int(call) for call in tiny.workflow.calls if call.isdigit()]
    assert [entry.layer for entry in record.entries if entry.token_layout] == layers
    assert [entry.layer for entry in record.on(Route.SPARSE)] == layers[:-1]


def test_autoregressive_wan_is_sparse_over_its_cache_once_its_calls_are_seen(dtype):
    from winnow_attention.patches.install import last_record

    tiny = Tiny(Workflow("Wan", ("WAN21_CausalAR_T2V", tiny_models.WAN), "", plain(16, 2, 22, 26)), dtype)
    expected = tiny.sample(tiny.model, sampler="ar_video")
    unreached = tiny.patch(density=0.1)
    assert relative_error(tiny.sample(unreached, sampler="ar_video"), expected) < SAME
    assert not last_record(unreached).entries

    # ComfyUI 0.30 gives the cached blocks no options, so no override sees their calls. A hook supplies them here.
    wan, given = tiny.model.model.diffusion_model, {}
    wan.register_forward_pre_hook(lambda _, args, kwargs: given.update(kwargs), with_kwargs=True)
    for block in wan.blocks:
        block.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"transformer_options": given["transformer_options"]}),
            with_kwargs=True,
        )
    patched = tiny.patch(density=1.0)
    assert relative_error(tiny.sample(patched, sampler="ar_video"), expected) < SAME
    last_forward = [(entry.path, entry.layer, entry.why_dense) for entry in last_record(patched).entries[-4:]]
    assert [(path, layer) for path, layer, _ in last_forward[::2]] == [(Route.SPARSE, 0), (Route.SPARSE, 1)]
    assert [why for _, _, why in last_forward[1::2]] == ["cross-attention"] * 2


@pytest.mark.parametrize("with_reference", [False, True])
def test_vaces_reference_frame_is_protected_and_a_given_start_frame_is_not_taken_for_one(dtype, with_reference):
    from comfy_extras.nodes_wan import WanVaceToVideo

    class Vae:
        def encode(self, pixels):
            shape = (1, 16, (len(pixels) + 3) // 4, pixels.shape[1] // 8, pixels.shape[2] // 8)
            return torch.randn(shape, generator=torch.Generator().manual_seed(0))

    first_frame_given = (torch.arange(9) > 3).float()[:, None, None].expand(9, 176, 208)
    reference, empty = torch.ones(1, 176, 208, 3) if with_reference else None, [[None, {}]]
    made = WanVaceToVideo.execute(empty, empty, Vae(), 208, 176, 9, 1, 1.0, None, first_frame_given, reference)
    tiny = varied("Wan VACE", plain(*made[2]["samples"].shape[1:], extra=lambda draw: made[0][0][1]), dtype)
    record, seen = tiny.run(density=0.1)
    rows = 11 * 13 * made[3]
    calls = [(entry, call) for entry, call in zip(record.entries, seen, strict=True) if entry.path is Route.SPARSE]
    assert len(calls) == 6 and made[3] == with_reference
    for entry, call in calls:
        assert entry.token_layout == TokenLayout((Span(0, rows, "reference"),) if rows else (), (3, 11, 13))
        assert entry.protected == (((0, rows),) if rows else ()) and call.row_errors()[rows:].median() > 2 * SAME_ROW


def test_sd15s_own_head_dim_runs_sparse_with_one_log_line(dtype, winnow_log):
    from winnow_attention.patches.install import last_record

    name, config = WORKFLOWS["SD1.5"].model
    tiny = Tiny(WORKFLOWS["SD1.5"]._replace(model=(name, config | {"model_channels": 160, "num_heads": 4})), dtype)
    patched = tiny.patch(density=1.0)
    assert relative_error(tiny.sample(patched), tiny.sample(tiny.model)) < SAME
    assert len(last_record(patched).on(Route.SPARSE)) == 3 and len(winnow_log()) == 1
