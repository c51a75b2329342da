"""LTX-Video and LTX-2: the video, then its guides, which are the latent's last frames. Audio is a stream of its own."""

from ...sampling.causes import Cause
from ...sampling.tokens import TokenLayout
from .layout import ForwardInputs, LayoutResolver, grid_of, latent_shapes, lay_out, length_of


def read(inputs: ForwardInputs) -> LayoutResolver:
    conds, text = inputs.conds, length_of(inputs.context)
    video_shape, *audio_shapes = latent_shapes(inputs)
    audio = sum(shape[2] for shape in audio_shapes) + length_of((conds.get("ref_audio") or {}).get("tokens"))
    frames, rows, columns = grid_of(video_shape, 1)
    guides = 0 if conds.get("keyframe_idxs") is None else conds["keyframe_idxs"].shape[2]
    guide_frames, leftover = divmod(guides, rows * columns)
    video = (frames - guide_frames) * rows * columns

    def resolve(q_len: int, kv_len: int) -> TokenLayout | Cause:
        if audio in (q_len, kv_len):
            return Cause.AUDIO
        if kv_len == text:
            return Cause.CROSS_ATTENTION
        # The model drops the gaps of a guide that is smaller than the video, so fewer than `guides` may be left.
        kept = kv_len - video
        if leftover or video <= 0 or not min(guides, 1) <= kept <= guides:
            return TokenLayout() if q_len == kv_len else Cause.CROSS_ATTENTION
        # A guide with a strength splits the queries: a call for the video's, then one for the guides'.
        # Where both are as long, only their masks tell them apart: see `Family.masked_queries`.
        if q_len in (kv_len, video):
            return lay_out([], (frames - guide_frames, rows, columns), [("reference", kept)])
        return Cause.GUIDES if q_len == kept else Cause.CROSS_ATTENTION

    return resolve
