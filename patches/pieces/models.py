"""Which modules of each model run in pieces, and how."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from .by_heads import ByHeads, Normed
from .by_tokens import ByTokens
from .embeddings import ChannelsLast, DeferredLinear, FinalLayer, OncePerFrame, OncePerValue, OutputByFrames
from .split import Split

_H3_ATTENTION = ByHeads(
    "self-attention",
    {"x": 0, "rope_freqs": 1},
    heads="heads",
    output="out_proj",
    projections={"qkv_proj": 3},
    protected_tokens=1024,
)
_WAN_ATTENTION = ByHeads(
    "self-attention",
    {"x": 1, "freqs": 1},
    needs_whole=("attn1_patch",),
    heads="num_heads",
    output="o",
    projections={"v": 1},
    normed=(Normed("q", "norm_q"), Normed("k", "norm_k")),
)
_LTX_ATTENTION = ByHeads(
    "self-attention",
    {"x": 1, "pe": 1},
    shared=("mask",),
    heads="heads",
    output="to_out",
    projections={"to_v": 1, "to_gate_logits": 1},
    normed=(Normed("to_q", "q_norm"), Normed("to_k", "k_norm")),
    head_axes={"pe": 2, "k_pe": 2},
)
_LTX_VIDEO_TO_AUDIO = replace(
    _LTX_ATTENTION,
    name="attention from audio to video",
    token_axes={"context": 1, "k_pe": 1},
    shared=("x", "pe"),
    normed=(Normed("to_q", "q_norm"), Normed("to_k", "k_norm", "context")),
)
_LTX_CROSS_ATTENTION = ByTokens(
    "cross-attention", {"x": 1, "pe": 1}, ("context", "mask", "k_pe"), context_layers=("to_k", "to_v", "k_norm"), held=4
)
_LTX_BLOCK = {"attn1": _LTX_ATTENTION, "attn2": _LTX_CROSS_ATTENTION, "ff": ByTokens("MLP", {"x": 1})}
_LTX_TIMESTEPS = OncePerValue("timestep embedding", {"timestep": 0}, result_axis=0)

# By the name of a class under comfy.ldm, which its subclasses share. A key names a child, or one of its own methods.
SPLITS: Mapping[str, Mapping[str, Split]] = {
    "minimax.model.MiniMaxH3Model": {
        "video_patch_proj": DeferredLinear("embedding", {"input": 0}),
        "final_layer": FinalLayer("last layer", {"x": 0}, ("t_emb",)),
    },
    "minimax.model.DiTBlock": {"attn": _H3_ATTENTION, "mlp": ByTokens("MLP", {"x": 0}, held=1.5)},
    "wan.model.WanModel": {"patch_embedding": ChannelsLast("embedding", {"input": 2})},
    "wan.model.WanAttentionBlock": {
        "self_attn": _WAN_ATTENTION,
        "cross_attn": ByTokens(
            "cross-attention",
            {"x": 1},
            ("context",),
            context_layers=("k", "v", "norm_k", "k_img", "v_img", "norm_k_img"),
            held=4,
        ),
        "ffn": ByTokens("MLP", {"input": 1}),
    },
    "lightricks.model.BasicTransformerBlock": _LTX_BLOCK,
    "lightricks.av_model.LTXAVModel": {
        "_precompute_freqs_cis": OncePerValue("rotary table", {"indices_grid": 2}, result_axis=1),
        "av_ca_video_scale_shift_adaln_single": _LTX_TIMESTEPS,
        "av_ca_a2v_gate_adaln_single": _LTX_TIMESTEPS,
        "_process_output": OutputByFrames("last layer", {}, shared=None),  # It is given all the forward's options.
    },
    "lightricks.av_model.BasicAVTransformerBlock": _LTX_BLOCK
    | {
        "audio_to_video_attn": replace(_LTX_CROSS_ATTENTION, name="attention from video to audio"),
        "video_to_audio_attn": _LTX_VIDEO_TO_AUDIO,
        "get_ada_values": OncePerFrame("modulation", {"timestep": 1}, ("scale_shift_table",)),
    },
}


class Footprint(NamedTuple):
    """The values that a forward holds for each token at its peak.

    `room` is what the pieces hold besides, unless one head needs more. More room is faster, and leaves less for the
    clip. Each model has about the most that lets 6 GiB hold a clip 1.8 times as long as without Winnow, or H3's 2.5.
    """

    whole: int
    in_pieces: int
    room: int
    masked: int = 0  # those that a noise mask may add, by giving each token a timestep of its own

    def saved(self, tokens: int) -> int:
        return max(0, (self.whole - self.in_pieces) * tokens - self.room)


def _h3_footprint(model: Any) -> Footprint:
    attention, mlp = model.blocks[0].attn.out_proj, model.blocks[0].mlp.fc2
    width = model.hidden_size
    return Footprint(4 * width + 3 * mlp.in_features, 2 * width + attention.in_features, room=620 * 10**6)


def _ltx_footprint(model: Any) -> Footprint:
    return Footprint(13 * model.inner_dim, 6 * model.inner_dim, room=340 * 10**6, masked=13 * model.inner_dim)


FOOTPRINTS: Mapping[str, Callable[[Any], Footprint]] = {
    "minimax.model.MiniMaxH3Model": _h3_footprint,
    "wan.model.WanModel": lambda model: Footprint(3 * model.dim + 2 * model.ffn_dim, 4 * model.dim, room=295 * 10**6),
    "lightricks.model.LTXVModel": _ltx_footprint,
}


def footprint_of(model: nn.Module) -> Footprint | None:
    """None for a model that does not run in pieces."""
    footprint = _entry(FOOTPRINTS, model, None)
    return footprint and footprint(model)


class Target(NamedTuple):
    module: nn.Module
    method: str
    split: Split


def targets_in(model: nn.Module) -> Iterator[Target]:
    for owner in model.modules():
        for name, split in _entry(SPLITS, owner, {}).items():
            if isinstance(part := getattr(owner, name, None), nn.Module):
                yield Target(part, "forward", split)
            elif part is not None:
                yield Target(owner, name, split)


def _entry(table: Mapping[str, Any], module: nn.Module, default: Any) -> Any:
    names = (f"{cls.__module__.removeprefix('comfy.ldm.')}.{cls.__name__}" for cls in type(module).__mro__)
    return next((table[name] for name in names if name in table), default)
