"""What happened to each attention call of one sampling pass."""

from dataclasses import dataclass, field
from enum import Enum

import torch
from torch import Tensor

from ..kernels.spec.spans import Spans
from .tokens import Span, TokenLayout


class Route(Enum):
    SPARSE = "sparse"
    DENSE = "dense"
    HANDED_ON = "handed on"


@dataclass(slots=True)
class CallRecord:
    """One attention call. `step` and `layer` are None for a call from outside the model, such as a ControlNet's."""

    step: int | None
    layer: int | None
    path: Route = Route.HANDED_ON
    why_dense: str | None = None  # why it was not meant to be sparse
    reason: str | None = None  # why it was handed on
    tokens: int = 0  # queries
    precision: str | None = None  # None when handed on
    triton: bool = False  # on a kernel path, False means that the torch twins ran it
    planned: bool = False  # it made new token orders
    known: TokenLayout | None = None  # for a call of the main attention
    protected: Spans = ()  # of a sparse call
    emphasised: tuple[Span, ...] = ()

    # The rest is filled in when the run ends. A head is counted once for each item of the batch.
    density: float | None = None  # of a sparse call: the mean over heads
    error: float | None = None  # audited: the mean over heads
    worst_error: float | None = None
    heads: int = 0
    raised_heads: int = 0  # those to which the guard gave more blocks
    seconds: float | None = None  # without warming up; None for a call that was not timed
    dense_seconds: float | None = None  # what the attention that Winnow replaced takes for such a call


@dataclass
class RunRecord:
    steps: int = 0
    entries: list[CallRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the user should know or change, each said once
    family: str | None = None
    stopped: bool = False  # by an error or by the user
    for_speed: bool = True  # as in the settings
    override: str | None = None  # another node's, if Winnow kept calls from it
    warm_up_seconds: float = 0.0  # what the first calls of the kernels took beyond the later ones
    estimate_skips_override: bool = False  # a dense estimate is of the host's backend, under another pack's override
    _unread: list[tuple[CallRecord, Tensor]] = field(default_factory=list, repr=False)

    def on(self, path: Route) -> list[CallRecord]:
        return [entry for entry in self.entries if entry.path is path]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def defer_findings(self, entry: CallRecord, density: Tensor, error: Tensor, raised: Tensor) -> None:
        """Keep a copy of these (batch, heads) tensors for `close`: reading now would wait for the GPU on every call."""
        self._unread.append((entry, torch.stack((density, error, raised)).flatten(1)))

    def close(self) -> None:
        """Read the findings, in one transfer from each device."""
        unread, self._unread = self._unread, []
        for device in {findings.device for _, findings in unread}:
            here = [(entry, findings) for entry, findings in unread if findings.device == device]
            table = torch.cat([findings for _, findings in here], dim=1).cpu()
            parts = table.split([findings.shape[1] for _, findings in here], dim=1)
            for (entry, _), part in zip(here, parts, strict=True):
                density, error, raised = part.tolist()
                entry.heads, entry.raised_heads = len(raised), sum(times > 0 for times in raised)
                entry.density, entry.error = sum(density) / entry.heads, sum(error) / entry.heads
                entry.worst_error = float(part[1].max())  # which, unlike max(), keeps a NaN
