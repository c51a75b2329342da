"""Wan 2.1, 2.2 and their relatives: the video, with references before or after it.

The prompt, I2V's CLIP features and all audio come by cross-attention.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from ...sampling.causes import Cause
from ...sampling.layers import Layers
from ...sampling.tokens import Span, TokenLayout
from .layout import ForwardInputs, LayoutResolver, by_length, count_patches, grid_of, lay_out, length_of

MOST_VACE_REFERENCES = 8
HUMO_AUDIO_KEYS = 16  # for each frame
S2V_MOTION = ((1, 2), (1, 4), (4, 8))  # the previous clip at three scales: frames, and a token's side in latent pixels


def read(inputs: ForwardInputs) -> LayoutResolver:
    """Fun's reference picture and VACE's reference frames lead; Phantom's subjects and in-context references follow."""
    if inputs.options.get("ar_state") is not None:
        return _read_autoregressive(inputs)
    frames = _vace_references(inputs.conds.get("vace_context"))
    trailing = count_patches(inputs.conds.get("context_latents"), inputs.model.patch_size)
    return by_length(_layout(inputs, _fun_reference(inputs), frames, trailing), others=_prompts(inputs))


def read_dancer(inputs: ForwardInputs) -> LayoutResolver:
    """The CLIP features of the dancer's picture are cross-attended together with those of the first frame."""
    features = length_of(inputs.conds.get("clip_fea")) + length_of(inputs.conds.get("clip_fea_ref"))
    others = _prompts(inputs) | {features: Cause.CROSS_ATTENTION}
    return by_length(_layout(inputs, _fun_reference(inputs)), others=others)


def read_s2v(inputs: ForwardInputs) -> LayoutResolver:
    """The reference picture follows the video, and then the end of the previous clip."""
    trailing = _unpadded_patches(inputs.conds.get("reference_latent"), inputs.model.patch_size)
    if (motion := inputs.conds.get("reference_motion")) is not None:
        height, width = motion.shape[-2:]
        trailing += sum(frames * (height // side) * (width // side) for frames, side in S2V_MOTION)
    return by_length(_layout(inputs, trailing=trailing), others=_prompts(inputs))


def read_humo(inputs: ForwardInputs) -> LayoutResolver:
    trailing = _unpadded_patches(inputs.conds.get("reference_latent"), inputs.model.patch_size)
    return by_length(_layout(inputs, trailing=trailing), others=_prompts(inputs) | {HUMO_AUDIO_KEYS: Cause.AUDIO})


def read_animate(inputs: ForwardInputs) -> LayoutResolver:
    return by_length(_animate_layout(inputs), others=_prompts(inputs))


def read_animate2(inputs: ForwardInputs) -> LayoutResolver:
    """With a pose video, each frame's queries make a call of their own: to the whole video, then one frame of pose."""
    tokens, prompts = _animate_layout(inputs), _prompts(inputs)
    frames, rows, columns = grid_of(inputs.x.shape, inputs.model.patch_size)
    frame, video, whole_video = rows * columns, frames * rows * columns, by_length(tokens, others=prompts)
    pose = count_patches([inputs.conds.get("pose_latents")], inputs.model.patch_size)

    def resolve(q_len: int, kv_len: int) -> TokenLayout | Cause:
        if q_len == frame and kv_len == video + frame and kv_len not in prompts:
            return TokenLayout((*tokens.spans, Span(video, kv_len, "reference")), tokens.grid, keys_only=True)
        if (q_len, kv_len) in ((frame, video), (pose, pose)) and q_len != video:
            return Cause.REFERENCES
        return whole_video(q_len, kv_len)

    return resolve


def read_scail(inputs: ForwardInputs) -> LayoutResolver:
    """The reference pictures, the video, then the pose video."""
    leading, pose = (
        count_patches([inputs.conds.get(name)], inputs.model.patch_size)
        for name in ("reference_latent", "pose_latents")
    )
    return by_length(_layout(inputs, leading, trailing=pose), others=_prompts(inputs))


def layers(model: Any) -> Layers:
    """A VACE block shares the number of the block that it follows."""
    vace = {layer: [model.vace_blocks[index]] for layer, index in getattr(model, "vace_layers_mapping", {}).items()}
    return [[block, *vace.get(layer, ())] for layer, block in enumerate(model.blocks)]


def _layout(
    inputs: ForwardInputs, leading: int = 0, reference_frames: Collection[int] = (), trailing: int = 0
) -> TokenLayout:
    """`leading` and `trailing` count reference tokens. The latent's `reference_frames` are references too."""
    patch = inputs.model.patch_size
    trailing += count_patches([inputs.conds.get("time_dim_concat")], patch)
    return lay_out(
        [("reference", leading)], grid_of(inputs.x.shape, patch), [("reference", trailing)], reference_frames
    )


def _animate_layout(inputs: ForwardInputs) -> TokenLayout:
    """The character's picture is the first frame of the whole latent, which a context window may have anywhere."""
    frames = inputs.clip_frames or range(inputs.x.shape[2])
    pictures = [place for place, frame in enumerate(frames) if frame == 0] if any(frames) else []
    return _layout(inputs, _fun_reference(inputs), pictures)


def _prompts(inputs: ForwardInputs) -> dict[int, Cause]:
    return dict.fromkeys((length_of(inputs.context), length_of(inputs.conds.get("clip_fea"))), Cause.CROSS_ATTENTION)


def _fun_reference(inputs: ForwardInputs) -> int:
    picture = None if inputs.model.ref_conv is None else inputs.conds.get("reference_latent")
    return _unpadded_patches(picture, inputs.model.patch_size)


def _unpadded_patches(latent: Tensor | None, patch: Sequence[int]) -> int:
    if latent is None:
        return 0
    return math.prod(size // step for size, step in zip(latent.shape[:1:-1], patch[::-1], strict=False))


def _vace_references(control: Tensor | None) -> list[int]:
    """`control` is (batch, controls, channels, frames, height, width). A reference fills only the first 16 channels.

    The references lead the clip, but a looped context window may have them anywhere. A control that is blank in
    many frames has none. This waits for the GPU, just after the forward's sigma has been read.
    """
    if control is None:
        return []
    is_blank = (control[:, :, 16:].abs().amax((2, 4, 5)) < 1e-2).any(1).any(0).tolist()
    frames = [frame for frame, blank in enumerate(is_blank) if blank]
    return frames if len(frames) <= min(MOST_VACE_REFERENCES, len(is_blank) - 1) else []


def _read_autoregressive(inputs: ForwardInputs) -> LayoutResolver:
    """New frames attend to all frames so far. The earlier frames are too many to protect."""
    new_tokens, prompts = count_patches([inputs.x], inputs.model.patch_size), _prompts(inputs)

    def resolve(q_len: int, kv_len: int) -> TokenLayout | Cause:
        return TokenLayout() if q_len == new_tokens <= kv_len and kv_len not in prompts else Cause.CROSS_ATTENTION

    return resolve
