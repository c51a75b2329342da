"""What happened to each attention call of one sampling pass. Only reports read it: no decision does."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.spec.spans import Spans
from .causes import Cause, Reason
from .settings import NodeInputs
from .tokens import Span, TokenLayout


class Route(Enum):
    SPARSE = "sparse"
    DENSE = "dense"
    PASSED_THROUGH = "passed through"


@dataclass(slots=True)
class CallRecord:
    """One attention call. A layer that another node splits by heads makes several."""

    step: int | None  # None outside the model, as in a ControlNet
    layer: int | None  # None outside the model's blocks, as in a refiner
    path: Route = Route.PASSED_THROUGH
    why_dense: Cause | None = None
    reason: Reason | None = None  # why it was passed through
    detail: str | None = None  # a fuller message than `reason`, where there is one
    tokens: int = 0  # queries
    device: torch.device | None = None
    token_layout: TokenLayout | None = None  # of a call of the main attention
    emphasised: tuple[Span, ...] = ()
    precision: str | None = None  # None when passed through
    triton: bool = False  # on a kernel path, False means that the PyTorch reference ran it
    planned: bool = False  # it made new token orders
    protected: Spans = ()  # the keys that a sparse call always kept

    # The rest is filled in when the run ends. A head is counted once for each item of the batch.
    density: float | None = None  # of a sparse call: the mean over heads
    error: float | None = None  # the audited error: the mean over heads
    worst_error: float | None = None
    item_densities: tuple[float, ...] = ()  # for each item of the batch, the mean over its heads
    item_errors: tuple[float, ...] = ()
    heads: int = 0
    raised_heads: int = 0  # those to which the guard gave more keys
    seconds: float | None = None  # without warming up; None for a call that was not timed
    dense_seconds: float | None = None  # what the attention that Winnow replaced takes for such a call


class Vram(NamedTuple):
    """In bytes, on one GPU."""

    peak: int  # the most that was seen in use, by any allocator or process
    winnow: int  # an upper bound on Winnow's part of that: its workspace and its plans
    total: int


class SavedVram(NamedTuple):
    """What `save_vram` did in a pass that was long enough for it to act."""

    estimate: int  # in bytes, from the model's widths; 0 if any module ran whole
    whole: tuple[str, ...]  # sentences that say which modules ran whole, and why


@dataclass
class RunRecord:
    steps: int = 0
    entries: list[CallRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the user should know or change, each said once
    layers: int = 0
    family: str | None = None
    inputs: NodeInputs | None = None  # copied from the settings
    for_speed: bool = True  # whether a pass that gains nothing is worth a warning
    stopped: bool = False  # by an error or by the user
    override: str | None = None  # the name of another node's override, if Winnow kept calls from it
    winner: str | None = None  # the name of a patch that kept self-attention from Winnow; a note says what to do
    warm_up_seconds: float = 0.0  # what the first calls of the kernels took beyond the later ones
    estimate_skips_override: bool = False  # a dense estimate is of the backend alone, without another pack's override
    plan_bytes: int = 0  # in VRAM when the pass ended
    vram: Vram | None = None
    saved_vram: SavedVram | None = None
    _unread: list[tuple[CallRecord, Tensor]] = field(default_factory=list, repr=False)

    def on(self, path: Route) -> list[CallRecord]:
        return [entry for entry in self.entries if entry.path is path]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def defer_stats(self, entry: CallRecord, density: Tensor, error: Tensor, guard_level: Tensor) -> None:
        """Keep a copy of these (batch, heads) tensors for `close`: reading now would wait for the GPU on every call."""
        self._unread.append((entry, torch.stack((density, error, guard_level))))

    def close(self) -> None:
        """Read the deferred stats, in one transfer from each device."""
        unread, self._unread = self._unread, []
        for device in {stats.device for _, stats in unread}:
            here = [(entry, stats) for entry, stats in unread if stats.device == device]
            table = torch.cat([stats.flatten(1) for _, stats in here], dim=1).cpu()
            parts = table.split([stats[0].numel() for _, stats in here], dim=1)
            for (entry, stats), part in zip(here, parts, strict=True):
                density, error, guard_levels = part.tolist()
                entry.heads, entry.raised_heads = len(guard_levels), sum(level > 0 for level in guard_levels)
                entry.density, entry.error = sum(density) / entry.heads, sum(error) / entry.heads
                entry.worst_error = float(part[1].max())  # Python's max() could drop a NaN
                entry.item_densities, entry.item_errors, _ = map(tuple, part.reshape(stats.shape).mean(2).tolist())
