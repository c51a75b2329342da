"""MiniMax-H3: one packed sequence of text, keyframes and references, audio, then the video."""

from ...sampling.causes import Cause
from ...sampling.tokens import Kind
from .layout import ForwardInputs, LayoutResolver, Part, by_length, grid_of, latent_shapes, lay_out, length_of

# ComfyUI's names for its segments; any other is a keyframe or a reference picture.
KINDS: dict[str, Kind] = {"text": "text", "audio": "audio", "cond_audio": "audio", "ref_audio": "audio"}


def read(inputs: ForwardInputs) -> LayoutResolver:
    video_shape, audio_shape = latent_shapes(inputs)
    text = length_of(inputs.context)
    # The layout was made for the whole clip. In a context window the model makes another, with these lengths.
    lengths = {"text": text, "audio": audio_shape[-2] * audio_shape[-1]}
    segments = inputs.conds["minimax_payload"]["layout"].segments
    parts: list[Part] = [
        (KINDS.get(name, "reference"), lengths.get(name, stop - start)) for start, stop, name in segments
    ]
    video = [name for _, _, name in segments].index("video")
    tokens = lay_out(parts[:video], grid_of(video_shape, inputs.model.patch_size), parts[video + 1 :])
    return by_length(tokens, others={text: Cause.TEXT_REFINER})
