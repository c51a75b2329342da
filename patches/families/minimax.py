"""MiniMax-H3: one packed sequence of text, keyframes and references, audio, then the video."""

from ...sampling.tokens import TEXT_REFINER, ForwardInputs, Kind, LayoutResolver
from .layout import Part, grid_of, latent_shapes, lay_out, length_of, reader

# The host's names for its segments; any other is a keyframe or a reference picture.
KINDS: dict[str, Kind] = {"text": "text", "audio": "audio", "cond_audio": "audio", "ref_audio": "audio"}


def read(evaluation: ForwardInputs) -> LayoutResolver:
    video_shape, audio_shape = latent_shapes(evaluation)
    text = length_of(evaluation.context)
    # The layout was made for the whole clip. In a context window the model makes another, which differs in these.
    lengths = {"text": text, "audio": audio_shape[-2] * audio_shape[-1]}
    segments = evaluation.conds["minimax_payload"]["layout"].segments
    parts: list[Part] = [
        (KINDS.get(name, "reference"), lengths.get(name, stop - start)) for start, stop, name in segments
    ]
    video = [name for _, _, name in segments].index("video")
    tokens = lay_out(parts[:video], grid_of(video_shape, evaluation.model.patch_size), parts[video + 1 :])
    return reader(tokens, others={text: TEXT_REFINER})
