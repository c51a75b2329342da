"""The real models' sizes, and the clip that `step` samples with each."""

import math
import statistics
from typing import Any, NamedTuple

from ...kernels.spec.sparsity import PRESETS
from ...sampling.record import RunRecord
from ..clips.jobs import CPU_GRID, GRID, Grid
from ..session import Row

STEPS = 5  # The first is not timed. At the node's defaults one of the others plans again.
# Random weights give attention no structure, so a usual limit would make every head dense. None reaches this one.
FIXED_DENSITY: dict[str, Any] = {
    "quality": "custom",
    "density": PRESETS["balanced"][0],
    "error_limit": 100.0,
    "min_tokens": 0,
}


class ModelSize(NamedTuple):
    supported: str  # its class in comfy.supported_models
    config: dict[str, Any]
    layers: int
    grid: Grid
    text: tuple[int, int]  # tokens, width
    audio: tuple[int, ...] = ()  # the shape of its latent, without the batch
    channels: int = 16
    patch: int = 2
    protected_tokens: int = 0  # MiniMax-H3 attends to text, stereo audio and video as one sequence.

    @property
    def tokens(self) -> int:
        return self.protected_tokens + math.prod(self.grid)

    @property
    def latent(self) -> tuple[int, ...]:
        frames, rows, columns = self.grid
        return 1, self.channels, frames, self.patch * rows, self.patch * columns

    def tiny(self) -> "ModelSize":
        return self._replace(config={key: TINY[key] for key in self.config}, layers=2, grid=CPU_GRID)


H3 = {"hidden_size": 5376, "num_attention_heads": 56, "ffn_hidden_size": 14336}
H3 |= {"time_embed_hidden_size": 5376, "time_embed_dim": 2688}
LTX2 = {"num_attention_heads": 32, "cross_attention_dim": 4096, "audio_num_attention_heads": 32}
LTX2 |= {"audio_cross_attention_dim": 2048, "connector_num_attention_heads": 30}
TINY = dict.fromkeys(("dim", "ffn_dim", *H3, *LTX2), 128) | {"audio_cross_attention_dim": 64}
TINY |= {key: 1 for key in ("num_heads", *LTX2) if key.endswith("heads")}
MODELS = {
    "wan1.3b": ModelSize("WAN21_T2V", {"dim": 1536, "ffn_dim": 8960, "num_heads": 12}, 30, GRID, (512, 4096)),
    "wan14b": ModelSize("WAN21_T2V", {"dim": 5120, "ffn_dim": 13824, "num_heads": 40}, 40, GRID, (512, 4096)),
    # Five seconds at 864x480, and at 1280x704.
    "h3": ModelSize("MiniMaxH3", H3, 50, (37, 15, 27), (128, 5120), (32, 2, 207), 24, protected_tokens=128 + 2 * 207),
    "ltx2": ModelSize("LTXAV", LTX2, 48, (16, 22, 40), (1024, 2 * 3840), (8, 126, 16), channels=128, patch=1),
}


def served(record: RunRecord | None, layers: int) -> Row:
    """Raises unless the kernels took the self-attention of every layer at every step."""
    assert record is not None
    calls = [call for call in record.entries if call.token_layout is not None and call.precision]
    if (count := len({(call.step, call.layer) for call in calls})) != layers * STEPS:
        raise RuntimeError(f"It served {count} of {layers * STEPS} layers and steps. {' '.join(record.notes)}")
    plans = len({call.step for call in calls if call.planned and call.step})
    return {"plans": plans, "density": statistics.fmean(call.density or 1 for call in calls)}
