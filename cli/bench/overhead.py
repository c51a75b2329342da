"""Times what Winnow adds to a call that it hands on. It runs inside a forward, where all is as a real call finds it."""

import logging
import statistics
import time
from typing import Any

import comfy.sample
from comfy.ldm.modules.attention import wrap_attn
from torch import Tensor

from ...nodes import WinnowAttention, WinnowDemoModel
from ...patches.block_patches import IN_PATCH_KEY
from ...patches.install import SLOT
from ..progress import say
from .inputs import DTYPES
from .results import OverheadRow, OverheadTable

CALLS = {"Short cross-attention": (1024, 77), "Long self-attention": (16384, 16384)}  # queries, keys
HEADS, HEAD_DIM = 2, 128
LAPS_PER_ROUND, CALLS_PER_LAP = 20, 20  # a lap is long against the clock's own cost, and short against a time slice


@wrap_attn
def _do_nothing(q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return q


def measure_overhead(dtype: str, rounds: int) -> OverheadTable:
    say("Timing calls that are handed on")
    laps, rows = rounds * LAPS_PER_ROUND, list[OverheadRow]()

    def first_block(arguments: dict[str, Any], host: dict[str, Any]) -> Any:
        options = arguments["transformer_options"] | {IN_PATCH_KEY: False}  # as the model's own calls have them
        for name, lengths in CALLS.items():
            q, k = (arguments["img"].new_zeros(1, n, HEADS * HEAD_DIM, dtype=DTYPES[dtype]) for n in lengths)
            rows.append(_measure(name, q, k, options, laps))
        return host["original_block"](arguments)

    plain, text, latent = WinnowDemoModel.execute(width=16, height=16, frames=1).result
    # In a dense step, the default precision leaves every call to a backend of the user's own, as ours appears to be.
    model = WinnowAttention.execute(plain, dense_steps="0")[0]
    model.set_model_patch_replace(first_block, "dit", "double_block", 0)
    empty, logger = latent["samples"], logging.getLogger("winnow")
    level = logger.level
    logger.setLevel(logging.ERROR)  # the pass would end in a warning that Winnow did nothing
    try:
        comfy.sample.sample(model, empty, 1, 1.0, "euler", "simple", text, text, empty, disable_pbar=True, seed=0)
    finally:
        logger.setLevel(level)
    return OverheadTable(dtype, laps * CALLS_PER_LAP, rows)


def _measure(name: str, q: Tensor, k: Tensor, options: dict[str, Any], laps: int) -> OverheadRow:
    if _do_nothing(q, k, k, HEADS, transformer_options=options) is not q:
        raise RuntimeError(f"{name} was not handed on, so its time would be the kernels'.")
    without = {key: value for key, value in options.items() if key != SLOT}
    pairs = [(_lap(q, k, without), _lap(q, k, options)) for _ in range(laps)]  # in turns, as a CPU's clock drifts
    plain, patched = map(statistics.median, zip(*pairs, strict=True))
    return OverheadRow(name, q.shape[1], k.shape[1], plain, patched, patched - plain)


def _lap(q: Tensor, k: Tensor, options: dict[str, Any]) -> float:
    """Microseconds for one call."""
    start = time.perf_counter()
    for _ in range(CALLS_PER_LAP):
        _do_nothing(q, k, k, HEADS, transformer_options=options)
    return 1e6 * (time.perf_counter() - start) / CALLS_PER_LAP
