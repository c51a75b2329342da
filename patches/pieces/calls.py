"""The attention calls that pieces make. Routing, captures and the record see them as one call."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch

from ...sampling.record import CallRecord
from ..call import ComfyCall

PIECE_KEY = "winnow_piece"  # in the options that a piece is given


@dataclass
class Piece:
    """One run of an attention module, on some of its heads or some of its queries."""

    heads: int | None = None  # of the whole module, if it is split by heads
    q_len: int | None = None  # of the whole module, if it is split by queries
    workspace: int | None = None  # the bytes that are left for the kernels
    entries: list[CallRecord] = field(default_factory=list)  # one for each attention call that the piece has made

    def whole(self, call: ComfyCall) -> ComfyCall:
        """Has the sizes of the call that `call` is a piece of. Its values mean nothing."""
        whole = copy.copy(call)
        whole.heads, whole.q_len = self.heads or call.heads, self.q_len or call.q_len
        sizes = (whole.heads, whole.q_len, call.head_dim)
        if not call.skip_reshape:
            sizes = (whole.q_len, whole.heads * call.head_dim)  # type: ignore[assignment]
        whole.q = call.q.as_strided((len(call.q), *sizes), [0] * (len(sizes) + 1))
        return whole


class HeadGatherer:
    """Collects a call's groups of heads in host memory, so that a capture has them all and takes no VRAM."""

    def __init__(self) -> None:
        self._pieces: list[Piece] = []
        self._calls: list[ComfyCall] = []

    def add(self, call: ComfyCall, piece: Piece | None) -> ComfyCall | None:
        """Returns the whole call once its last group has come."""
        if piece is None or piece.heads is None:
            return call
        if any(piece is seen for seen in self._pieces):  # As of whole calls, the first one is kept.
            return None
        on_host = copy.copy(call)
        on_host.q, on_host.k, on_host.v = call.q.cpu(), call.k.cpu(), call.v.cpu()
        self._pieces.append(piece)
        self._calls.append(on_host)
        if sum(one.heads for one in self._calls) < piece.heads:
            return None
        whole, axis = copy.copy(call), 1 if call.skip_reshape else 2
        whole.q, whole.k, whole.v = (torch.cat([getattr(one, x) for one in self._calls], axis) for x in "qkv")
        whole.heads, whole.mask = piece.heads, None if call.mask is None else call.mask.cpu()
        return whole


def joined_entries(entries: list[CallRecord], splits: Iterable[list[Piece]]) -> list[CallRecord]:
    """The finished record's entries, with one for each call that was split. `splits` has each module run's pieces."""
    joined: dict[int, CallRecord | None] = {}
    for pieces in splits:
        for parts in _alike(pieces):
            joined |= dict.fromkeys(map(id, parts)) | {id(parts[0]): _join(parts, pieces[0].q_len)}
    return [kept for entry in entries if (kept := joined.get(id(entry), entry)) is not None]


def _alike(pieces: list[Piece]) -> Iterator[tuple[CallRecord, ...]]:
    """The parts of each call. Those that took different paths, as when memory ran out for one, stay apart."""
    for parts in zip(*(piece.entries for piece in pieces), strict=False):
        if len({(part.path, part.precision, part.reason) for part in parts}) == 1:
            yield parts


def _join(parts: tuple[CallRecord, ...], q_len: int | None) -> CallRecord:
    heads = sum(part.heads for part in parts)

    def total(name: str) -> float | None:
        values = [getattr(part, name) for part in parts]
        return None if None in values else sum(values)

    def mean(name: str) -> float | None:
        return None if total(name) is None else sum(getattr(part, name) * part.heads for part in parts) / heads

    def item_means(name: str) -> tuple[float, ...]:
        by_item = zip(*(getattr(part, name) for part in parts), strict=False)  # A part that was not audited has none.
        return tuple(sum(x * part.heads for x, part in zip(item, parts, strict=True)) / heads for item in by_item)

    errors = [part.worst_error for part in parts if part.worst_error is not None]
    return replace(
        parts[0],
        tokens=q_len or parts[0].tokens,
        planned=any(part.planned for part in parts),
        density=mean("density"),
        error=mean("error"),
        worst_error=float(torch.tensor(errors, dtype=torch.float64).max()) if errors else None,  # This keeps a NaN.
        item_densities=item_means("item_densities"),
        item_errors=item_means("item_errors"),
        heads=heads,
        raised_heads=sum(part.raised_heads for part in parts),
        seconds=total("seconds"),
        dense_seconds=total("dense_seconds"),
    )
