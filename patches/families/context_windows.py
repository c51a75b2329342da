"""Which frames of the clip a forward has, under ComfyUI's context windows."""

from collections.abc import Mapping
from typing import Any


def window_of(options: Mapping[str, Any]) -> tuple[int, ...] | None:
    """The frames that a context window renders. Other packs write to these options too, so they may be anything."""
    try:
        return tuple(map(int, options["context_window"].index_list))
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


def clip_frames(options: Mapping[str, Any], base_model: Any) -> list[int] | None:
    """For each frame of a context window's latent, the frame of the whole clip that it shows.

    ComfyUI may put the frame before the window in front, and then overwrites each retained place with that frame of
    the clip.
    """
    if (window := window_of(options)) is None:
        return None
    anchor = getattr(options["context_window"], "causal_anchor_index", None)
    frames = window if anchor is None or anchor < 0 else (anchor, *window)
    handler = getattr(base_model.current_patcher, "model_options", {}).get("context_handler")
    retained = [*getattr(handler, "cond_retain_index_list", ()), *getattr(handler, "latent_retain_index_list", ())]
    return [place if place in retained else frame for place, frame in enumerate(frames)]
