"""Models that are newer than the tested ComfyUI, which stand in by their calls alone, and keys beyond the queries."""

import pytest
import torch
from test_host_calls import randn, start_run
from tiny_sampling import SAME_ROW, on_top, tiny_of
from torch import nn

from winnow_attention.patches.families import layers_of
from winnow_attention.sampling.causes import Cause
from winnow_attention.sampling.record import Route
from winnow_attention.sampling.tokens import Span, TokenLayout

pytestmark = pytest.mark.usefixtures("comfyui")

TEXT = 13


def stand_in(name, **attributes):
    module, _, cls = f"comfy.ldm.{name}".rpartition(".")
    return type(cls, (nn.Module,), {"__module__": module, **attributes})()


@torch.inference_mode()
def served(model, latent_shape, lengths, tensor_options, **conds):
    """The record of one forward that makes a call for each (queries, keys) of `lengths`."""
    from comfy.ldm.modules.attention import attention_pytorch

    def executor(x, t, c_concat, context, control, options, **conds):
        for q_len, kv_len in lengths:
            q, k = (randn(1, length, 128, seed=length).to(**tensor_options) for length in (q_len, kv_len))
            attention_pytorch(q, k, k, 2, transformer_options=options)

    executor.class_obj = type("BaseModel", (), {"diffusion_model": model})
    run = start_run(model, density=0.2, error_limit=0)
    options = {"optimized_attention_override": run.attention}
    run.apply_model(executor, randn(*latent_shape), torch.ones(1), None, randn(1, TEXT, 8), None, options, **conds)
    return run.finish().entries


def test_qwen_image_21_is_sparse_in_the_pictures_call_with_the_text_and_references_kept(tensor_options):
    model, reference = stand_in("qwen_image21.model.QwenImage21Transformer2DModel"), torch.zeros(1, 64, 24, 32)
    lengths = [(5, 5), (768, 773), (8, 781), (768, 1549)]  # text, a reference as large as the picture, text, picture
    *prefix, picture = served(model, (1, 64, 24, 32), lengths, tensor_options, ref_latents=[reference], image_slots=[5])
    assert [entry.why_dense for entry in prefix] == [Cause.PREFIX] * 3
    assert picture.token_layout.spans == (Span(0, 5, "text"), Span(5, 773, "reference"), Span(773, 781, "text"))
    assert (picture.path, picture.protected) == (Route.SPARSE, ((0, 781),))
    assert 0.5 < picture.density < 0.8  # half of the keys are kept for every query, and no query is protected


def test_wan_animate_2_is_sparse_frame_by_frame_with_the_character_and_the_pose_kept(tensor_options):
    model = stand_in("wan.model_animate2.WanAnimate2Model", patch_size=(1, 2, 2), ref_conv=None)
    frame, pose = 128, torch.zeros(1, 16, 7, 16, 32)
    lengths = [(7 * frame, 7 * frame), (frame, 8 * frame), (frame, 9 * frame), (8 * frame, TEXT)]
    entries = served(model, (1, 16, 8, 16, 32), lengths, tensor_options, pose_latents=pose)
    assert [entry.why_dense for entry in entries] == [Cause.REFERENCES, Cause.REFERENCES, None, Cause.CROSS_ATTENTION]
    assert (entries[2].path, entries[2].protected) == (Route.SPARSE, ((0, frame), (8 * frame, 9 * frame)))


@pytest.mark.parametrize(
    "conds",
    [
        {"ref_latents": [torch.zeros(1, 128, 5, 7)]},
        {"txt_states": torch.zeros(1, TEXT, 8), "ref_states": torch.zeros(1, 35, 8)},
    ],
    ids=["as given", "embedded before sampling"],
)
def test_flux3_has_blocks_for_the_picture_alone_and_then_keeps_its_references_and_text(tensor_options, conds):
    early, joint = ([nn.Identity() for _ in range(count)] for count in (5, 28))
    modes = {"image": early, "image_cond": [nn.Identity()] * 5}
    model = stand_in("flux3.model.Flux3", content_mode_blocks=modes, single_blocks=joint)
    assert layers_of(model) == [[block] for block in early + joint]
    alone, together = served(model, (1, 128, 24, 32), [(768, 768), (816, 816)], tensor_options, **conds)
    assert (alone.path, alone.token_layout) == (Route.SPARSE, TokenLayout(grid=(1, 24, 32)))
    assert together.token_layout.spans == (Span(768, 803, "reference"), Span(803, 816, "text"))
    assert (together.path, together.protected) == (Route.SPARSE, ((768, 816),))


def test_ming_image_keeps_its_direct_context_and_the_reference_frames_after_its_picture(tensor_options):
    model = stand_in("lumina.model.NextDiT", patch_size=2, pad_tokens_multiple=32, siglip_embedder=None)
    conds = {"direct_context": torch.zeros(1, 25, 8), "ref_frames": [torch.zeros(1, 16, 9, 14)]}
    lengths = [(64, 64), (832, 832), (896, 896)]
    text, pictures, main = served(model, (1, 16, 2, 32, 48), lengths, tensor_options, **conds)
    assert (text.why_dense, pictures.why_dense) == (Cause.TEXT_REFINER, Cause.IMAGE_REFINER)
    spans = Span(0, 38, "text"), Span(38, 64, "padding"), Span(832, 867, "reference"), Span(867, 896, "padding")
    assert (main.path, main.token_layout) == (Route.SPARSE, TokenLayout(spans, (2, 16, 24)))


def test_kandinsky_6_keeps_its_reference_and_leaves_its_audio_dense(tensor_options):
    model = stand_in("kandinsky6.model.Kandinsky6NativeAVDiT", patch_size=(1, 2, 2))
    conds = {"latent_shapes": [(1, 16, 5, 16, 32), (1, 70, 40)], "k6_reference": torch.zeros(1, 16, 1, 16, 32)}
    lengths = [(TEXT, TEXT), (768, 768), (768, TEXT), (70, 70), (70, TEXT), (768, 70), (70, 768)]
    entries = served(model, (1, 1, 43760), lengths, tensor_options, **conds)
    causes = [Cause.TEXT_REFINER, None, Cause.CROSS_ATTENTION, *[Cause.AUDIO] * 4]
    assert [entry.why_dense for entry in entries] == causes
    assert (entries[1].protected, entries[1].token_layout.grid) == (((640, 768),), (5, 8, 16))


def test_an_unknown_models_extra_keys_count_as_references_in_front(tensor_options):
    main, cross = served(nn.Identity(), (1, 16, 48, 64), [(768, 900), (768, TEXT)], tensor_options)
    assert (main.path, main.protected, cross.why_dense) == (Route.SPARSE, ((0, 132),), Cause.CROSS_ATTENTION)


def test_keys_that_another_node_appends_are_kept_as_references(tensor_options):
    def append_keys(below, backend, q, k, v, **kwargs):
        if q.shape == k.shape:
            k, v = (torch.cat([x, x[:, :70].flip(1)], dim=1) for x in (k, v))
            outputs.append((below(backend, q, k, v, **kwargs), backend(q, k, v, **kwargs)))
            return outputs[-1][0]
        return below(backend, q, k, v, **kwargs)

    from winnow_attention.patches.install import last_record

    tiny, outputs = tiny_of("Wan Camera", tensor_options["dtype"]), []
    model = on_top(tiny.patch(density=1.0), append_keys)
    tiny.sample(model)
    assert [entry.protected for entry in last_record(model).on(Route.SPARSE)] == [((462, 532),)] * 2
    assert all((sparse - dense).norm() < SAME_ROW * dense.norm() for sparse, dense in outputs)
