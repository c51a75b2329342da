"""The real models' sizes, and the clip that `step` samples with each."""

import math
import statistics
from typing import Any, NamedTuple

from ...sampling.record import RunRecord
from ..clips.jobs import CPU_GRID, GRID, Grid
from ..session import Row

STEPS = 5  # The first is not timed. At the node's defaults one of the others plans again.
# Random weights give attention no structure, so a usual limit would make every head dense. None reaches this one.
FIXED_TENTH: dict[str, Any] = {"quality": "custom", "density": 0.1, "error_limit": 100.0, "min_tokens": 0}


class ModelSize(NamedTuple):
    supported: str  # its class in comfy.supported_models
    config: dict[str, Any]
    layers: int
    grid: Grid
    text: tuple[int, int]  # tokens, width
    audio_frames: int = 0  # MiniMax-H3 attends to text, stereo audio and video as one sequence.

    @property
    def protected_tokens(self) -> int:
        return self.text[0] + 2 * self.audio_frames if self.audio_frames else 0

    @property
    def tokens(self) -> int:
        return self.protected_tokens + math.prod(self.grid)

    def tiny(self) -> "ModelSize":
        config = {key: TINY[key] for key in self.config}
        return ModelSize(self.supported, config, 2, CPU_GRID, (8, self.text[1]), min(self.audio_frames, 4))


H3 = {"hidden_size": 5376, "num_attention_heads": 56, "ffn_hidden_size": 14336}
H3 |= {"time_embed_hidden_size": 5376, "time_embed_dim": 2688}
TINY = dict.fromkeys(("dim", "ffn_dim", *H3), 128) | {"num_heads": 1, "num_attention_heads": 1}
MODELS = {
    "wan1.3b": ModelSize("WAN21_T2V", {"dim": 1536, "ffn_dim": 8960, "num_heads": 12}, 30, GRID, (512, 4096)),
    "wan14b": ModelSize("WAN21_T2V", {"dim": 5120, "ffn_dim": 13824, "num_heads": 40}, 40, GRID, (512, 4096)),
    "h3": ModelSize("MiniMaxH3", H3, 50, (37, 15, 27), (128, 5120), audio_frames=207),  # five seconds at 864x480
}


def served(record: RunRecord | None, tokens: int, layers: int) -> Row:
    """Raises unless the kernels took every self-attention call of the pass."""
    assert record is not None
    calls = [call for call in record.entries if call.tokens == tokens and call.precision]
    if len(calls) != layers * STEPS:
        raise RuntimeError(f"It served {len(calls)} of {layers * STEPS} self-attention calls. {' '.join(record.notes)}")
    plans = sum(call.planned for call in calls if call.step) // layers
    return {"plans": plans, "density": statistics.fmean(call.density or 1 for call in calls)}
