"""What a caller asks of sparse attention, and the token orders that can be kept between calls."""

from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from .constants import QUERY_BLOCK
from .spans import Spans, checked_spans, clipped, total

METHODS = ("clustered", "sla", "window")
BLOCK_SIZES = ((128, 64), (128, 128), (64, 128), (64, 64), (32, 32))  # queries, keys
# Each is a density and an error limit: for the clustered method, and for those that keep whole blocks.
PRESETS = {"balanced": (0.04, 0.12), "draft": (0.03, 0.3), "high": (0.08, 0.07)}
BLOCK_PRESETS = {"balanced": (0.1, 0.2), "draft": (0.06, 0.3), "high": (0.2, 0.08)}
BY_METHOD: Any = None


def preset(quality: str, method: str) -> tuple[float, float]:
    """The density and the error limit. SLA-distilled LoRAs are trained at one fixed density, so sla has no limit."""
    density, limit = (PRESETS if method == "clustered" else BLOCK_PRESETS)[quality]
    return density, 0.0 if method == "sla" else limit


@dataclass(frozen=True)
class SparsityConfig:
    """The fields of the public `Sparsity`, whose docstring describes them. It adds `plan`, which needs the kernels."""

    method: str = METHODS[0]
    density: float = BY_METHOD
    error_limit: float | None = None
    block_size: tuple[int, int] = BLOCK_SIZES[0]
    grid: tuple[int, int, int] | None = None
    protected: Spans = ()
    protected_keys: Spans = ()

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method cannot be {self.method!r}. Choose one of: {', '.join(METHODS)}.")
        if self.density is BY_METHOD:
            object.__setattr__(self, "density", preset("balanced", self.method)[0])
        if not (isinstance(self.density, Real) and 0 < self.density <= 1):
            raise ValueError(f"density is {self.density!r}. Give the share of keys to keep, above 0 and up to 1.")
        if not (self.error_limit is None or (isinstance(self.error_limit, Real) and self.error_limit >= 0)):
            raise ValueError(f"error_limit is {self.error_limit!r}. Give a relative error such as 0.2, or 0 for none.")
        object.__setattr__(self, "block_size", checked_block_size(self.block_size))
        for name in ("protected", "protected_keys"):
            object.__setattr__(self, name, checked_spans(getattr(self, name), name))
        object.__setattr__(self, "grid", None if self.grid is None else _checked_grid(self.grid))

    @property
    def limit(self) -> float:
        """`error_limit`, or its default."""
        return preset("balanced", self.method)[1] if self.error_limit is None else float(self.error_limit)

    @property
    def unit(self) -> tuple[int, int]:
        """How many queries keep the same keys, and how many keys are kept or skipped together."""
        return (QUERY_BLOCK, 1) if self.needs_plan else self.block_size

    @property
    def needs_plan(self) -> bool:
        return self.method == "clustered"

    def query_spans(self, q_len: int) -> Spans:
        """The protected queries of a call."""
        return clipped(self.protected, q_len)

    def key_spans(self, kv_len: int) -> Spans:
        """The protected keys of a call."""
        return clipped(self.protected + self.protected_keys, kv_len)

    def unprotected(self, q_len: int, kv_len: int) -> tuple[int, int]:
        """How many queries and keys are not protected."""
        return q_len - total(self.query_spans(q_len)), kv_len - total(self.key_spans(kv_len))


@dataclass(frozen=True, eq=False)
class Plan:
    """A `Sparsity` with its token orders. Keys are still chosen afresh on every call.

    The orders are int32 (batch, heads, q_len) and (batch, kv_heads, kv_len), on any device; None if none are needed.
    Protected queries come first. Keys end with the outliers, then the protected ones.
    A plan also serves a multiple of its batch, in which item i takes the orders of item i % batch.
    """

    sparsity: SparsityConfig
    q_order: Tensor | None = None
    k_order: Tensor | None = None
    kinds: Tensor | None = None  # uint8 (batch, heads): the kind of order that each head's queries take
    made_for: SparsityConfig | None = None  # set by `serving` if tokens have moved: the orders number them as before

    @property
    def nbytes(self) -> int:
        return sum(order.nbytes for order in (self.q_order, self.k_order) if order is not None)

    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> "Plan":
        """With `non_blocking` the copy is only queued: the same stream may use it at once, but the CPU may not."""
        if self.q_order is None or self.k_order is None:
            return self
        q_order, k_order = (order.to(device, non_blocking=non_blocking) for order in (self.q_order, self.k_order))
        kinds = None if self.kinds is None else self.kinds.to(device, non_blocking=non_blocking)
        return replace(self, q_order=q_order, k_order=k_order, kinds=kinds)

    def serving(self, sparsity: SparsityConfig, q_len: int, kv_len: int) -> "Plan | None":
        """The same orders for the same latent beside another prompt, or None if the unprotected tokens differ."""
        if self.q_order is None or self.k_order is None or not sparsity.needs_plan:
            return Plan(sparsity)
        own, lengths = self.made_for or self.sparsity, (self.q_order.shape[2], self.k_order.shape[2])
        if own.unprotected(*lengths) != sparsity.unprotected(q_len, kv_len):
            return None
        same_spans = (own.protected, own.protected_keys) == (sparsity.protected, sparsity.protected_keys)
        return replace(self, sparsity=sparsity, made_for=None if same_spans and lengths == (q_len, kv_len) else own)


def checked_block_size(block_size: object) -> tuple[int, int]:
    for known in BLOCK_SIZES:
        if block_size in (known, list(known)):
            return known
    raise ValueError(f"block_size cannot be {block_size!r}. Choose one of: {', '.join(map(str, BLOCK_SIZES))}.")


def _checked_grid(grid: object) -> tuple[int, ...]:
    if isinstance(grid, (tuple, list)) and len(grid) == 3 and all(isinstance(n, Integral) and int(n) > 0 for n in grid):
        return tuple(map(int, grid))
    raise ValueError(f"grid cannot be {grid!r}. Give (frames, rows, columns) in tokens, such as (21, 30, 52).")
