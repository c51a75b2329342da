"""What a sampler is given for each family and variant, and the attention calls that its model then makes.

Sizes are odd where the model pads them, references differ in size from the picture, and no span ends on a block's edge.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import tiny_models as tiny
import torch

TEXT = 13
OTHER_CALLS = {"x": "cross-attention", "t": "text refiner", "i": "image refiner", "a": "audio", "g": "guides"}


class Workflow(NamedTuple):
    family: str | None  # its name in FAMILIES
    model: tuple[str, dict]  # a class's name in comfy.supported_models, and its configuration from tiny_models
    calls: str  # a character for each attention call of a forward: the layer of a main one, else a key of OTHER_CALLS
    inputs: Callable  # from `draw(kind, *shape)`, which gives random values, to the keywords of `sampler_inputs`


def sampler_inputs(noise, text, latent=None, mask=None, **conds):
    """`noise` and `latent` are lists for audio-video models."""
    return noise, latent, mask, [[text, {"pooled_output": torch.ones(1, 8)} | conds]]


def plain(*shape, text=TEXT, extra=lambda draw: {}):
    """A latent of `shape`, without its batch, and a prompt of `text` tokens."""

    def inputs(draw):
        return {"noise": draw("picture", 1, *shape), "text": draw("text", 1, text, tiny.TEXT_DIM)} | extra(draw)

    return inputs


def references(*shapes):
    return lambda draw: {"reference_latents": [draw("reference", 1, *shape) for shape in shapes]}


def padded_prompt(draw):
    return {"attention_mask": (torch.arange(TEXT) < TEXT - 3).long()[None]}


def qwen_edit(draw):
    return references((16, 1, 9, 14), (16, 1, 12, 7))(draw) | padded_prompt(draw)


def z_image_omni(draw):
    """Two references, of which only the first has SigLIP features, and a caption more than there are references."""
    features = SimpleNamespace(image_sizes=[(3, 48, 80)], last_hidden_state=draw("reference", 1, 15, 24))
    captions = [draw("text", 1, length, tiny.TEXT_DIM) for length in (5, 34, 3)]
    conds = {"clip_vision_outputs": [features], "reference_latents_text_embeds": captions}
    return references((16, 10, 14), (16, 8, 6))(draw) | conds


def wan_image(draw):
    features = SimpleNamespace(penultimate_hidden_states=draw("reference", 1, 17, 1280))
    return {"clip_vision_output": features, "concat_latent_image": torch.ones(1, 16, 3, 21, 27)}


def wan_subjects(draw):
    in_context = [draw("reference", 1, 16, 2, 7, 9), draw("reference", 1, 16, 1, 10, 6)]
    return {"time_dim_concat": draw("reference", 1, 16, 1, 21, 27), "context_latents": in_context}


def vace(controls):
    frames, masks = ([torch.ones(1, channels, 3, 22, 26)] * controls for channels in (32, 64))
    return plain(16, 3, 22, 26, extra=lambda draw: {"vace_frames": frames, "vace_mask": masks})


def s2v(draw):
    return references((16, 1, 22, 26))(draw) | {"reference_motion": draw("reference", 1, 16, 19, 22, 26)}


def humo(draw):
    return references((16, 1, 22, 26))(draw) | {"audio_embed": torch.ones(1, 3, 8, 5, 1280)}


def animate(draw):
    """As ComfyUI's node makes it: the latent's first frame stands for the character's picture."""
    noise = torch.cat([draw("reference", 1, 16, 1, 22, 26), draw("picture", 1, 16, 3, 22, 26)], dim=2)
    return plain(16, 4, 22, 26)(draw) | {"noise": noise}


def scail(draw):
    return references((16, 1, 21, 27), (16, 1, 21, 27))(draw) | {
        "pose_video_latent": draw("reference", 1, 16, 3, 11, 13)
    }


def dancer(draw):
    features = SimpleNamespace(penultimate_hidden_states=draw("reference", 1, 17, 1280))
    return wan_image(draw) | {"clip_vision_output_ref": features}


def krea2(method):
    """The model reads its references only if it is told how to number them."""

    def inputs(draw):
        given = plain(16, 1, 37, 45, extra=references((16, 1, 9, 14), (16, 1, 12, 7)))(draw)
        return given | {"text": draw("text", 1, TEXT, 3 * 64), "reference_latents_method": method}

    return inputs


def hunyuan_reference(draw):
    return {"ref_latent": draw("reference", 1, 16, 1, 10, 14)} | padded_prompt(draw)


def glyphs(draw):
    return {"conditioning_byt5small": draw("text", 1, 5, 1472)}


def hunyuan15_image(draw):
    features = SimpleNamespace(last_hidden_state=draw("reference", 1, 9, 24))
    return {"clip_vision_output": features} | glyphs(draw)


def ltx_guided(frames=1, strength=1.0, downscale=1, audio=False):
    """A guide as ComfyUI's own node appends it. A smaller one is spread over whole frames, with gaps."""

    def inputs(draw):
        from comfy_extras.nodes_lt import LTXVAddGuide

        noise, guide = draw("picture", 1, 128, 3, 10, 14), draw("reference", 1, 128, frames, 10, 14)
        entry = {"pre_filter_count": frames * 140, "strength": strength, "pixel_mask": None}
        entry["latent_shape"] = [frames, 10 // downscale, 14 // downscale]
        spread, gaps = guide, None
        if downscale > 1:
            spread, gaps = LTXVAddGuide.dilate_latent(guide[..., ::downscale, ::downscale], downscale)
        empty, unmasked, conds = torch.zeros_like(noise), torch.ones(1, 1, 3, 1, 1), [[None, {}]]
        conds, _, latent, mask = LTXVAddGuide.append_keyframe(
            conds, conds, 0, empty, unmasked, spread, strength, (8, 32, 32), gaps, latent_downscale_factor=downscale
        )
        noise = torch.cat([noise, torch.zeros_like(guide)], dim=2)
        text = draw("text", 1, TEXT, tiny.TEXT_DIM * (1 + audio))
        given = {"noise": noise, "latent": latent, "mask": mask, "text": text, "guide_attention_entries": [entry]}
        if audio:
            sound = draw("audio", 1, 8, 21, 16)
            given |= {"noise": [noise, sound], "latent": [latent, torch.zeros_like(sound)]}
            given |= {"mask": [mask, torch.ones_like(sound)], "ref_audio": {"tokens": draw("audio", 1, 6, 128)}}
        return given | conds[0][1] | padded_prompt(draw)

    return inputs


def h3(video=(3, 21, 27), text=TEXT, audio=11, extra=lambda draw: {}):
    def inputs(draw):
        noise = [draw("picture", 1, 24, *video), draw("audio", 1, 32, 2, audio)]
        return {"noise": noise, "text": draw("text", 1, text, tiny.TEXT_DIM)} | extra(draw)

    return inputs


def h3_picture(draw, height, width):
    return {
        "kind": "image",
        "latent_h": height,
        "latent_w": width,
        "latent": draw("reference", 1, 24, 1, height, width),
    }


def h3_references(draw):
    clip = {"kind": "video_audio", "latent_t": 2, "latent_h": 6, "latent_w": 8, "ref_audio_t": 4}
    clip |= {"latent": draw("reference", 1, 24, 2, 6, 8), "audio_latent": draw("audio", 1, 32, 2, 4)}
    return {"minimax_refs": [h3_picture(draw, 10, 14), clip]}


def h3_pictures_in_prompt(draw):
    """As the text encoder makes it: a reference picture's vision tokens stand among the words, tagged 0."""
    parts = [draw(kind, 1, length, tiny.TEXT_DIM) for kind, length in [("text", 5), ("reference", 9), ("text", 7)]]
    tags = torch.tensor([1] * 5 + [0] * 9 + [1] * 7)
    return {"text": torch.cat(parts, dim=1), "minimax_token_tags": tags, "minimax_refs": [h3_picture(draw, 10, 14)]}


def h3_keyframe(draw):
    return {"minimax_keyframes": [{"resolved_frame_index": 0, "latent": draw("reference", 1, 24, 1, 22, 28)}]}


PICTURE, VIDEO = (16, 37, 45), (16, 3, 21, 27)
KONTEXT = references((16, 9, 14), (16, 12, 7))
FLUX2_EDIT = references((128, 5, 7))
LUMINA = "Lumina or Z-Image"
WAN_I2V = tiny.WAN | {"model_type": "i2v", "in_dim": 36}
S2V = tiny.WAN | {"model_type": "s2v", "audio_inject_layers": [0]}
HUMO = tiny.WAN | {"model_type": "humo"}
SCAIL = tiny.WAN | {"model_type": "scail", "in_dim": 20}
DANCER = tiny.WAN | {"model_type": "wandancer", "in_dim": 36}
VACE = tiny.WAN | {"num_layers": 4, "vace_layers": 2, "vace_in_dim": 96}

WORKFLOWS = {
    "SD1.5": Workflow("UNet", ("SD15", tiny.SD15), "0x1x2x", plain(4, 19, 23)),
    "SDXL": Workflow("UNet", ("SDXL", tiny.SDXL), "0x1x2x3x", plain(4, 19, 23)),
    "SD3": Workflow("SD3", ("SD3", tiny.SD3), "012", plain(*PICTURE)),
    "SD3.5 Medium": Workflow("SD3", ("SD3", tiny.SD3 | {"x_block_self_attn_layers": [1]}), "0112", plain(*PICTURE)),
    "Flux": Workflow("Flux", ("Flux", tiny.FLUX), "012", plain(*PICTURE, extra=KONTEXT)),
    "Flux2": Workflow("Flux", ("Flux2", tiny.FLUX2), "012", plain(128, 19, 23, text=515, extra=FLUX2_EDIT)),
    "Krea 2": Workflow("Krea 2", ("Krea2", tiny.KREA2), "tttt01", krea2(None)),
    "Krea 2, references": Workflow("Krea 2", ("Krea2", tiny.KREA2), "tttt01", krea2("index")),
    "Chroma": Workflow("Chroma", ("Chroma", tiny.CHROMA), "012", plain(*PICTURE, extra=KONTEXT)),
    "Qwen-Image": Workflow("Qwen-Image", ("QwenImage", tiny.QWEN), "01", plain(16, 1, 37, 45, extra=qwen_edit)),
    "Lumina 2": Workflow(LUMINA, ("Lumina2", tiny.LUMINA), "ti01", plain(*PICTURE)),
    "Z-Image": Workflow(LUMINA, ("ZImage", tiny.Z_IMAGE), "ti01", plain(*PICTURE)),
    "Z-Image Omni": Workflow(
        LUMINA, ("ZImage", tiny.Z_IMAGE | {"siglip_feat_dim": 24}), "tii01", plain(*PICTURE, extra=z_image_omni)
    ),
    "Z-Image in pixels": Workflow(LUMINA, ("ZImagePixelSpace", tiny.Z_PIXELS), "ti01", plain(3, 75, 91)),
    "Wan I2V": Workflow("Wan", ("WAN21_I2V", WAN_I2V), "0xx1xx", plain(*VIDEO, extra=wan_image)),
    "Wan Phantom": Workflow("Wan", ("WAN21_T2V", tiny.WAN), "0x1x", plain(*VIDEO, extra=wan_subjects)),
    "Wan 2.2 Fun": Workflow(
        "Wan",
        ("WAN22_T2V", tiny.WAN | {"in_dim": 48, "out_dim": 48, "in_dim_ref_conv": 48}),
        "0x1x",
        plain(48, 3, 22, 26, extra=references((48, 1, 22, 26))),
    ),
    "Wan Camera": Workflow("Wan", ("WAN22_Camera", tiny.WAN | {"model_type": "camera_2.2"}), "0x1x", plain(*VIDEO)),
    "Wan VACE": Workflow("Wan", ("WAN21_Vace", VACE), "0x0x1x2x2x3x", vace(1)),
    "Wan S2V": Workflow("Wan S2V", ("WAN22_S2V", S2V), "0x1x", plain(16, 3, 22, 26, extra=s2v)),
    "Wan HuMo": Workflow("Wan HuMo", ("WAN21_HuMo", HUMO), "0xa1xa", plain(16, 3, 22, 26, extra=humo)),
    "Wan Animate": Workflow("Wan Animate", ("WAN22_Animate", tiny.WAN | {"model_type": "animate"}), "0xx1xx", animate),
    "Wan SCAIL": Workflow("Wan SCAIL", ("WAN21_SCAIL", SCAIL), "0xx1xx", plain(*VIDEO, extra=scail)),
    "WanDancer": Workflow("WanDancer", ("WAN22_WanDancer", DANCER), "0xx1xx", plain(*VIDEO, extra=dancer)),
    "Kandinsky 5": Workflow("Kandinsky 5", ("Kandinsky5", tiny.KANDINSKY), "t0x1x", plain(16, 3, 22, 26)),
    "Kandinsky 5 Image": Workflow(
        "Kandinsky 5", ("Kandinsky5Image", tiny.KANDINSKY | {"visual_embed_dim": 64}), "t0x1x", plain(16, 38, 46)
    ),
    "HunyuanVideo": Workflow(
        "HunyuanVideo", ("HunyuanVideo", tiny.HUNYUAN), "tt012", plain(16, 3, 22, 26, extra=hunyuan_reference)
    ),
    "HunyuanVideo 1.5": Workflow(
        "HunyuanVideo", ("HunyuanVideo15", tiny.HUNYUAN15), "tt012", plain(32, 3, 11, 13, extra=hunyuan15_image)
    ),
    "HunyuanImage": Workflow(
        "HunyuanVideo", ("HunyuanImage21", tiny.HUNYUAN_IMAGE), "tt012", plain(64, 19, 23, extra=glyphs)
    ),
    "LTX-Video": Workflow("LTX-Video", ("LTXV", tiny.LTX), "0x1x", plain(128, 3, 11, 13, extra=padded_prompt)),
    "LTX-Video, weak guide": Workflow("LTX-Video", ("LTXV", tiny.LTX), "0gx1gx", ltx_guided(strength=0.7)),
    "LTX-Video, long guide": Workflow("LTX-Video", ("LTXV", tiny.LTX), "0gx1gx", ltx_guided(frames=3, strength=0.7)),
    "LTX-Video, small guide": Workflow("LTX-Video", ("LTXV", tiny.LTX), "0x1x", ltx_guided(frames=2, downscale=2)),
    "LTX-2": Workflow("LTX-2", ("LTXAV", tiny.LTX2), "0xaaaa1xaaaa", ltx_guided(audio=True)),
    "Cosmos Predict2": Workflow("Cosmos Predict2", ("CosmosT2IPredict2", tiny.COSMOS), "0x1x", plain(*VIDEO)),
    "MiniMax-H3, references": Workflow("MiniMax-H3", ("MiniMaxH3", tiny.H3), "01", h3(extra=h3_references)),
    "MiniMax-H3, pictures in the prompt": Workflow(
        "MiniMax-H3", ("MiniMaxH3", tiny.H3 | {"token_refiner_num_layers": 0}), "01", h3(extra=h3_pictures_in_prompt)
    ),
    "MiniMax-H3, keyframe": Workflow("MiniMax-H3", ("MiniMaxH3", tiny.H3), "01", h3(extra=h3_keyframe)),
}
