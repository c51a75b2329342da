"""What happened to each attention call of one sampling pass."""

from dataclasses import dataclass, field
from enum import Enum

from torch import Tensor


class Path(Enum):
    SPARSE = "sparse"
    DENSE = "dense"
    HANDED_ON = "handed on"


@dataclass(slots=True)
class Entry:
    """One attention call. `step` and `layer` are None for a call from outside the model, such as a ControlNet's."""

    step: int | None
    layer: int | None
    path: Path = Path.HANDED_ON
    why_dense: str | None = None  # why it was not meant to be sparse
    reason: str | None = None  # why it was handed on
    precision: str | None = None  # None when handed on
    triton: bool = False  # on a kernel path, False means that the torch twins ran it
    density: float | None = None  # of a sparse call: the mean over heads, filled in when the record closes


@dataclass
class RunRecord:
    entries: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the user should know or change, each said once
    _unread: list[tuple[Entry, Tensor]] = field(default_factory=list, repr=False)

    def on(self, path: Path) -> list[Entry]:
        return [entry for entry in self.entries if entry.path is path]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def defer_density(self, entry: Entry, density: Tensor) -> None:
        """Keep a device tensor for `close`: reading it now would make the CPU wait for the GPU on every call."""
        self._unread.append((entry, density))

    def close(self) -> None:
        unread, self._unread = self._unread, []
        for entry, density in unread:
            entry.density = float(density.cpu().mean())
