"""Times what the node adds to a call that it passes on, from inside a real forward."""

import argparse
import logging
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...cli.host import start_comfyui
from ..session import Row, Session

CALLS = {"short cross-attention": (1024, 77), "long self-attention": (16384, 16384)}  # queries, keys
HEADS, HEAD_DIM = 2, 128
LAPS, CALLS_PER_LAP = 100, 20  # A lap is long against the clock's own cost, and short against a time slice.
OVERRIDE = "optimized_attention_override"


def run(session: Session, args: argparse.Namespace) -> None:
    start_comfyui()
    import comfy.sample
    from comfy.ldm.modules.attention import wrap_attn

    from ...nodes import WinnowAttention, WinnowDemoModel
    from ...patches.block_patches import IN_PATCH_KEY

    logging.getLogger("winnow").setLevel(logging.ERROR)  # The pass ends in a warning that Winnow did nothing.
    backend = wrap_attn(lambda q, *args, **kwargs: q)

    def first_block(arguments: dict[str, Any], extra: dict[str, Any]) -> Any:
        options = arguments["transformer_options"] | {IN_PATCH_KEY: False}  # as the model's own calls have them
        for name, lengths in CALLS.items():
            q, k = (arguments["img"].new_zeros(1, n, HEADS * HEAD_DIM, dtype=torch.bfloat16) for n in lengths)
            with table.row(name=name) as row:
                row |= _measure(backend, q, k, options)
        return extra["original_block"](arguments)

    with session.table("overhead", "Microseconds for a call to a backend that does nothing.") as table, table.guard():
        plain, text, latent = WinnowDemoModel.execute(width=16, height=16, frames=1).result
        # In a dense step, auto leaves every call to a backend of the user's own, as this one appears to be.
        model, empty = WinnowAttention.execute(plain, dense_steps="0")[0], latent["samples"]
        model.set_model_patch_replace(first_block, "dit", "double_block", 0)
        comfy.sample.sample(model, empty, 1, 1.0, "euler", "simple", text, text, empty, disable_pbar=True, seed=0)


def _measure(backend: Callable[..., Tensor], q: Tensor, k: Tensor, options: dict[str, Any]) -> Row:
    def lap(options: dict[str, Any]) -> float:
        start = time.perf_counter()
        for _ in range(CALLS_PER_LAP):
            backend(q, k, k, HEADS, transformer_options=options)
        return 1e6 * (time.perf_counter() - start) / CALLS_PER_LAP

    if backend(q, k, k, HEADS, transformer_options=options) is not q:
        raise RuntimeError("The call was not passed on, so its time would be the kernels'.")
    without = {key: value for key, value in options.items() if key != OVERRIDE}
    plain, patched = map(statistics.median, zip(*[(lap(without), lap(options)) for _ in range(LAPS)], strict=True))
    return {"unpatched": plain, "patched": patched, "added": patched - plain}
