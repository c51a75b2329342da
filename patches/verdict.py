"""Whether a pass gained from Winnow, and what to change if it did not."""

from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from . import dense_causes
from .record import Entry, Path, RunRecord

NOISE = 1.1  # the dense time is an estimate, so a smaller loss is not called one
UNSEEN = (
    "Winnow saw no attention call. Either this model does not use ComfyUI's attention hook, "
    "or another node has replaced its attention: remove that node, or this one."
)
# For a pass without a kernel call. The first of these that kept a call dense is the one to change.
CURES = {
    None: "The calls that were due to be sparse were handed on: see the reason that is given for them.",
    dense_causes.IN_DENSE_LAYERS: "Name fewer layers in dense_layers.",
    dense_causes.COUNTING_LAYERS: "Write dense_layers without negative numbers.",
    dense_causes.IN_DENSE_STEPS: "Name fewer steps in dense_steps.",
    dense_causes.BEFORE_START: "Lower start_percent: this pass ends before it.",
    dense_causes.AFTER_END: "Raise end_percent: this pass starts after it.",
    dense_causes.SPARSITY_OFF: "Turn sparsity on.",
}


class Times(NamedTuple):
    seconds: float
    dense_seconds: float

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "Times":
        """Sums over the calls for which both are known."""
        pairs = [(e.seconds, e.dense_seconds) for e in entries if e.seconds is not None and e.dense_seconds is not None]
        return cls(sum(seconds for seconds, _ in pairs), sum(dense for _, dense in pairs))

    @property
    def slower(self) -> bool:
        return self.seconds > NOISE * self.dense_seconds


def verdict(record: RunRecord) -> str | None:
    """None if the pass gained, or at least lost nothing."""
    if record.stopped:
        return None
    if not record.entries:
        return UNSEEN
    if not record.for_speed:
        return None
    sparse, dense = record.on(Path.SPARSE), record.on(Path.DENSE)
    if not sparse and not dense:
        return f"Winnow did nothing in this pass. {_cure_for_idling(record.entries)}"
    if Times.of(sparse + dense).slower:
        return f"Winnow was slower than the attention it replaced. {_cure_for_slowness(sparse, dense)}"
    return None


def _cure_for_idling(entries: list[Entry]) -> str:
    causes = {entry.why_dense for entry in entries}
    for cause, cure in CURES.items():
        if cause in causes:
            return cure
    if short := [entry.tokens for entry in entries if (entry.why_dense or "").endswith(dense_causes.UNDER_MIN_TOKENS)]:
        return f"Set min_tokens to {max(short)} or less, or remove the node: short sequences gain little."
    return "It saw no self-attention that it can take: remove the node."


def _cure_for_slowness(sparse: list[Entry], dense: list[Entry]) -> str:
    if not any(entry.triton for entry in sparse + dense):
        return "On the CPU plain PyTorch stands in for the kernels: use an NVIDIA GPU, or remove the node."
    cures = []
    if Times.of(dense).slower:
        cures.append("Set precision to 16-bit, which leaves dense calls to your own attention backend.")
    if Times.of(sparse).slower:
        raised = fmean(entry.raised_heads / max(1, entry.heads) for entry in sparse)
        if raised > 0.5:
            cures.append("The guard added blocks to most heads: choose a lower quality, or a higher error_limit.")
        else:
            longest = max(entry.tokens for entry in sparse if Times.of([entry]).slower)
            cures.append(f"Lower the density, or set min_tokens above {longest} so that these calls stay dense.")
    return " ".join(cures)
