"""MiniMax-H3: one packed sequence of the prompt, keyframes and references, audio, then the video."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from ...sampling.causes import Cause
from ...sampling.tokens import Kind
from .layout import ForwardInputs, LayoutResolver, Part, by_length, grid_of, latent_shapes, lay_out, length_of

AUDIO_SEGMENTS = ("audio", "cond_audio", "ref_audio")  # any other after the prompt is a keyframe or a reference
TAGS: dict[int, Kind] = {0: "reference", 1: "text", 2: "audio"}  # the text encoder marks what each token was made from


def read(inputs: ForwardInputs) -> LayoutResolver:
    payload, text = inputs.conds.get("minimax_payload") or {}, length_of(inputs.context)
    video_shape, audio_shape = latent_shapes(inputs)
    frames, rows, columns = grid = grid_of(video_shape, inputs.model.patch_size)
    _, patch_height, patch_width = inputs.model.patch_size
    layout = _packed_layout(payload, (text, frames, rows * patch_height, columns * patch_width, audio_shape[-1]))
    before: list[Part] = []
    parts, after = before, list[Part]()
    for start, stop, name in layout.segments:
        if name == "video":
            parts = after
        elif name == "text":
            parts += _prompt(payload, text)
        else:
            parts.append(("audio" if name in AUDIO_SEGMENTS else "reference", stop - start))
    return by_length(lay_out(before, grid, after), others={text: Cause.TEXT_REFINER})


def _packed_layout(payload: Mapping[str, Any], sizes: tuple[int, ...]) -> Any:
    """A context window has no layout, or that of the whole clip. The model then makes one in this way."""
    from comfy.ldm.minimax.model import PackedLayout

    if (layout := payload.get("layout")) is not None and layout.signature == sizes:
        return layout
    given = {name: payload[name] for name in ("keyframes", "refs", "frame_count") if payload.get(name) is not None}
    return PackedLayout(*sizes, **given)


def _prompt(payload: Mapping[str, Any], length: int) -> list[Part]:
    """The text encoder puts the vision tokens of each reference picture among the words."""
    if (tags := payload.get("text_token_tags")) is None:
        return [("text", length)]
    return [(TAGS.get(tag, "text"), len(list(run))) for tag, run in groupby(tags.flatten().tolist()[:length])]
