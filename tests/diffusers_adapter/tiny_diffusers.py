"""diffusers' own transformers and pipelines, tiny and with random weights, and inputs in each one's format."""

from typing import NamedTuple

import diffusers
import torch
from numerics import DEVICE, GPU

from winnow_attention.sampling.record import Route
from winnow_attention.sampling.tokens import Span, TokenLayout

DTYPE = torch.float16 if GPU else torch.float32
CLOSE = 3e-3 if GPU else 2e-5  # relative error, with every block kept
SPARSE = {"quality": "custom", "density": 0.25, "error_limit": 0, "min_tokens": 0}
EVERY_BLOCK = SPARSE | {"density": 1.0, "precision": "16-bit"}
GRID, VIDEO, TEXT, LAYERS = (3, 8, 10), 240, 6, 2
SIZE = {"num_attention_heads": 2, "attention_head_dim": 32, "in_channels": 4, "num_layers": LAYERS}
JOINT_SIZE = SIZE | {"num_layers": 1, "num_single_layers": 1}
WAN_SIZE = SIZE | {"out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "rope_max_seq_len": 32}


class Case(NamedTuple):
    model: torch.nn.Module
    inputs: dict
    layout: TokenLayout  # of the main attention, written out by hand
    calls: int = LAYERS

    def __call__(self, **changes):
        return self.model(**self.inputs | changes, return_dict=False)[0]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, DTYPE)


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def positions(*axes):
    return torch.cartesian_prod(*(torch.tensor(axis, dtype=torch.float32) for axis in axes)).to(DEVICE)


def build(name, seed=0, **config):
    torch.manual_seed(seed)
    return getattr(diffusers, name)(**config).to(DEVICE).eval().type(DTYPE)


def sparse_calls(patch):
    return patch.record.on(Route.SPARSE)


def common(*latent_shape, timestep=900.0):
    text = noise(1, TEXT, 8, seed=1)
    return {"hidden_states": noise(1, *latent_shape), "encoder_hidden_states": text, "timestep": tensor([timestep])}


def wan(seed=0):
    return Case(build("WanTransformer3DModel", seed, **WAN_SIZE), common(4, 3, 16, 20), TokenLayout((), GRID))


def wan_with_a_prompt_as_long_as_the_video():
    case = wan()
    return case._replace(inputs=case.inputs | {"encoder_hidden_states": noise(1, VIDEO, 8)})


def wan_vace():
    model = build("WanVACETransformer3DModel", **WAN_SIZE, vace_layers=[0], vace_in_channels=20)
    control = noise(1, 20, 4, 16, 20)
    control[:, 16:, 0] = 0
    inputs = common(4, 4, 16, 20) | {"control_hidden_states": control}
    return Case(model, inputs, TokenLayout((Span(0, 80, "reference"),), GRID), LAYERS + 1)


def hunyuan_video():
    config = {"out_channels": 4, "num_refiner_layers": 1, "text_embed_dim": 8, "pooled_projection_dim": 8}
    model = build("HunyuanVideoTransformer3DModel", **JOINT_SIZE, **config, rope_axes_dim=(8, 12, 12))
    inputs = common(4, 3, 16, 20) | {"encoder_attention_mask": tensor([[1, 1, 1, 1, 0, 0]])}
    inputs |= {"pooled_projections": noise(1, 8), "guidance": tensor([6000.0])}
    return Case(model, inputs, TokenLayout((Span(VIDEO, VIDEO + TEXT, "text"),), GRID))


def ltx():
    model = build("LTXVideoTransformer3DModel", **SIZE, out_channels=4, cross_attention_dim=64, caption_channels=8)
    inputs = common(VIDEO, 4) | dict(zip(("num_frames", "height", "width"), GRID, strict=True))
    return Case(model, inputs | {"encoder_attention_mask": tensor([[1] * TEXT])}, TokenLayout((), GRID))


def ltx_with_a_guide():
    coordinates = torch.cat([positions([1], range(8), range(10)), positions(*map(range, GRID))]).T[None]
    inputs = common(80 + VIDEO, 4) | {"encoder_attention_mask": None, "video_coords": coordinates}
    return Case(ltx().model, inputs, TokenLayout((Span(0, 80, "reference"),), GRID))


def ltx2_with_a_guide():
    audio = {"audio_in_channels": 4, "audio_out_channels": 4, "audio_num_attention_heads": 2}
    audio |= {"audio_attention_head_dim": 8, "audio_cross_attention_dim": 16}
    config = SIZE | audio | {"out_channels": 4, "cross_attention_dim": 64, "caption_channels": 8}
    model = build("LTX2VideoTransformer3DModel", **config)
    video, guide = (model.rope.prepare_video_coords(1, frames, 8, 10, DEVICE) for frames in (3, 1))
    inputs = common(VIDEO + 80, 4) | {"video_coords": torch.cat([video, guide], 2), "audio_num_frames": 5}
    inputs |= {"audio_hidden_states": noise(1, 5, 4), "audio_encoder_hidden_states": noise(1, TEXT, 8)}
    return Case(model, inputs, TokenLayout((Span(VIDEO, VIDEO + 80, "reference"),), GRID))


FLUX_LAYOUT = TokenLayout((Span(0, TEXT, "text"), Span(TEXT + 240, TEXT + 252, "reference")), (1, 12, 20))


def flux_kontext():
    config = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (8, 12, 12)}
    inputs = common(252, 4, timestep=0.9) | {"pooled_projections": noise(1, 8), "txt_ids": noise(TEXT, 3) * 0}
    inputs["img_ids"] = torch.cat([positions([0], range(12), range(20)), positions([1], range(3), range(4))])
    return Case(build("FluxTransformer2DModel", **JOINT_SIZE, **config), inputs, FLUX_LAYOUT)


def flux2():
    config = {"joint_attention_dim": 8, "timestep_guidance_channels": 8, "axes_dims_rope": (8, 8, 8, 8)}
    ids = torch.cat([positions([0], range(12), range(20), [0]), positions([10], range(3), range(4), [0])])
    inputs = common(252, 4, timestep=0.9) | {"img_ids": ids[None], "txt_ids": positions([0], [0], [0], range(TEXT))}
    return Case(build("Flux2Transformer2DModel", **JOINT_SIZE, **config), inputs, FLUX_LAYOUT)


def minimax_h3():
    from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep

    config = dict.fromkeys(("hidden_size", "ffn_dim", "time_embed_hidden_dim", "time_embed_dim"), 16)
    config |= {"num_refiner_layers": 1, "audio_in_channels": 4, "text_dim": 8, "freq_dim": 8, "rope_freq_dim": 4}
    packed = MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        torch.ones(TEXT), 3, 16, 20, 5, (1, 2, 2), 2, audio_tag=2, video_tag=0, keyframe_anchors=("first",)
    )
    names = "position_ids", "token_tags", "video_indices", "audio_indices", "text_indices"
    inputs = common(80 + VIDEO, 16) | {name: x.to(DEVICE) for name, x in zip(names, packed, strict=False)}
    inputs |= {"audio_hidden_states": noise(1, 10, 4), "timestep": tensor([0.1, 0.999])}
    inputs["timestep_indices"] = tensor([0] * TEXT + [1] * 80 + [0] * (10 + VIDEO))
    layout = TokenLayout((Span(0, 6, "text"), Span(6, 86, "reference"), Span(86, 96, "audio")), GRID)
    return Case(build("MiniMaxH3Transformer3DModel", **SIZE, **config), inputs, layout)


CASES = [
    *(wan, wan_with_a_prompt_as_long_as_the_video, wan_vace, hunyuan_video),
    *(ltx, ltx_with_a_guide, ltx2_with_a_guide, flux_kontext, flux2, minimax_h3),
]
CACHES = {
    "first block": lambda pipe: diffusers.FirstBlockCacheConfig(threshold=0.2),
    "broadcast": lambda pipe: diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2,
        spatial_attention_timestep_skip_range=(0, 1001),
        current_timestep_callback=lambda: pipe.current_timestep,
    ),
}


def pipeline(name, scheduler=None, **parts):
    scheduler = scheduler or diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    pipe = getattr(diffusers, name)(scheduler=scheduler, vae=None, text_encoder=None, tokenizer=None, **parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def wan_pipeline(**parts):
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    return pipeline("WanPipeline", scheduler, transformer=wan().model, **parts)


def wan_arguments(steps=2, seed=0):
    prompts = {"prompt_embeds": noise(1, TEXT, 8, seed=1), "negative_prompt_embeds": noise(1, TEXT, 8, seed=2)}
    size = {"num_frames": 9, "height": 128, "width": 160, "latents": noise(1, 4, 3, 16, 20, seed=seed)}
    return prompts | size | {"num_inference_steps": steps, "output_type": "latent"}


def sample(pipe, steps=2, seed=0, **options):
    return pipe(**wan_arguments(steps, seed) | options).frames
