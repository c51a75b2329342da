"""One request for attention, checked for sense. `device.support` decides whether the kernels can take it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .kernel_config import KernelConfig
from .precision import FP8, MODES, Mode, Quantized, check_quantized
from .spans import clipped, total
from .sparsity import Plan, SparsityConfig


class Pattern(NamedTuple):
    """Blocks that the caller has chosen."""

    kept: Tensor  # bool (batch, heads, query blocks, key blocks)
    block_size: tuple[int, int]


class Sink(NamedTuple):
    """What `sink_attention` adds to a call, whose own k and v are the visible part of the window."""

    k: Tensor  # the prefix
    v: Tensor
    bias: Tensor | None  # float32 (batch, heads), on the window's logits
    normalize: bool


class SparseStats(NamedTuple):
    """What a sparse call did for each head. Each is float32 on the device, and starts (batch, heads)."""

    density: Tensor  # the share of the logits that were computed
    error: Tensor | None  # of the output, on the audit's rows, relative to what varies; None if there was no audit
    guard_level: Tensor  # log2 of the keys that the head kept over those that `Sparsity.density` gives it
    # (..., 3), for the same call at the next step: the guard level to start from, the square of the error of
    # rounding, and the number of calls so far, which moves the audit's rows. None if there was no audit.
    history: Tensor | None


def empty_stats(q: Tensor, audited: bool) -> SparseStats:
    batch, heads = q.shape[:2]
    density, error, level = q.new_empty(3, batch, heads, dtype=torch.float32)
    history = q.new_empty(batch, heads, 3, dtype=torch.float32) if audited else None
    return SparseStats(density, error if audited else None, level, history)


class Result(NamedTuple):
    out: Tensor  # (batch, heads, q_len, head_dim), over token-major memory
    lse: Tensor | None = None  # float32 (batch, heads, q_len), natural log
    stats: SparseStats | None = None
    row_sum: Tensor | None = None  # if asked not to normalize: `out` is then float32, and not yet divided by this
    config: KernelConfig | None = None  # the main loop's, where Triton ran it


class Execution(NamedTuple):
    """How to run a call."""

    workspace_fraction: float = 1.0  # of the usual budget: less runs fewer heads at a time, to the same bits
    cancelled: Callable[[], bool] | None = None  # asked before each operation
    reference: bool = False  # run it in PyTorch, to check the kernels against


USUAL = Execution()


@dataclass(frozen=True, eq=False)
class Call:
    """q is (batch, heads, q_len, head_dim); k and v are (batch, kv_heads, kv_len, head_dim). Any strides."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    causal: bool = False
    scale: float | None = None
    precision: str = "16-bit"
    sparsity: SparsityConfig | None = None
    return_lse: bool = False
    plan: Plan | None = None  # without one, a method that reorders tokens plans for this call alone
    pattern: Pattern | None = None
    audit: bool = False  # measure the error even where the result does not depend on it
    scales: tuple[Tensor, Tensor] | None = None  # with these, q and k are the values of `Quantized` ones
    sink: Sink | None = None
    history: Tensor | None = None  # `SparseStats.history` of this call at the last step
    # The audit's rows are attended in the call's own precision, which cannot show its rounding. So they are attended in
    # 16 bits as well, unless this says to take the rounding error from `history`.
    reuse_rounding: bool = False
    workspace: int | None = None  # the bytes that it may take beyond its inputs and output, if not the usual budget

    def __post_init__(self) -> None:
        check_inputs(self.q, self.k, self.v, self.scales)
        check_choices(self.precision, self.sparsity)
        if self.plan is not None:
            _check_plan(self.plan, self.q, self.k)
        if self.sparsity is not None and self.sparsity.method == "window":
            _check_grid(self.sparsity, self.q.shape[2], self.k.shape[2])
        if self.mask is not None:
            _check_mask(self.mask, self.q, self.k)

    @property
    def mode(self) -> Mode:
        if self.scales is None:
            return MODES[self.precision]
        if self.sparsity is not None and self.sparsity.needs_plan:  # packing would round the caller's values again
            return MODES["16-bit"]
        return MODES["fp8" if self.precision == "fp8" else "fp8-qk"]

    @property
    def quantized(self) -> tuple[Quantized, Quantized] | None:
        return None if self.scales is None else (Quantized(self.q, self.scales[0]), Quantized(self.k, self.scales[1]))

    @property
    def is_audited(self) -> bool:
        """The guard needs the audit, and the clustered method its exact rows. Otherwise it runs only if asked for."""
        return self.sparsity is not None and (self.audit or self.sparsity.limit > 0 or self.sparsity.needs_plan)

    @property
    def normalize(self) -> bool:
        return self.sink is None or self.sink.normalize

    @property
    def wants_gradients(self) -> bool:
        sink = () if self.sink is None else (self.sink.k, self.sink.v, self.sink.bias)
        return wants_gradients(self.q, self.k, self.v, self.mask, *(self.scales or ()), *sink)

    @property
    def softmax_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else float(self.scale)

    @property
    def block_size(self) -> tuple[int, int] | None:
        """None for a dense call."""
        if self.pattern is not None:
            return self.pattern.block_size
        return None if self.sparsity is None else self.sparsity.unit


def make_call(q: Tensor | Quantized, k: Tensor | Quantized, v: Tensor, **options: Any) -> Call:
    """From the library's arguments, where `sparsity` may be a Plan."""
    if isinstance(plan := options.get("sparsity"), Plan):
        options.update(sparsity=plan.sparsity, plan=plan)
    if isinstance(q, Quantized) and isinstance(k, Quantized):
        return Call(q.values, k.values, v, scales=(q.scale, k.scale), **options)
    if isinstance(q, Quantized) or isinstance(k, Quantized):
        raise ValueError("Only one of q and k is Quantized. Quantize both, or neither.")
    return Call(q, k, v, **options)


def check_choices(precision: str, sparsity: object) -> None:
    if precision not in MODES:
        raise ValueError(f"precision cannot be {precision!r}. Choose one of: {', '.join(MODES)}.")
    if not (sparsity is None or isinstance(sparsity, (SparsityConfig, Plan))):
        raise ValueError(f"sparsity cannot be {sparsity!r}. Give a Sparsity, such as Sparsity(density=0.1).")


def check_inputs(q: Tensor, k: Tensor, v: Tensor, scales: tuple[Tensor, Tensor] | None = None) -> None:
    if not all(isinstance(x, Tensor) and x.ndim == 4 for x in (q, k, v)):
        raise ValueError("q, k and v must be tensors of shape (batch, heads, tokens, head_dim).")
    if not q.shape[0] == k.shape[0] == v.shape[0] or k.shape[1:3] != v.shape[1:3] or q.shape[3] != k.shape[3]:
        raise ValueError(
            f"The shapes disagree: q {tuple(q.shape)}, k {tuple(k.shape)}, v {tuple(v.shape)}. Each is (batch, heads, "
            "tokens, head_dim): all share the batch, q and k the head_dim, and k and v the heads and tokens."
        )
    if q.shape[1] != k.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
        raise ValueError(
            f"q has {q.shape[1]} heads and k has {k.shape[1]}. The first must be a multiple of the second."
        )
    if scales is not None:
        check_quantized("q", Quantized(q, scales[0]))
        check_quantized("k", Quantized(k, scales[1]))
        if not (v.is_floating_point() and v.element_size() > 1):
            raise ValueError(f"v is {v.dtype}. Beside Quantized q and k, give it in float16 or bfloat16.")
    elif q.dtype == FP8:
        raise ValueError("q is FP8 with no scale. Give q and k as Quantized(values, scale), and v in 16 bits.")
    elif not (q.dtype == k.dtype == v.dtype and q.is_floating_point()):
        raise ValueError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}. Convert them to one floating-point type.")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v are on {q.device}, {k.device} and {v.device}. Move them to one device.")


def wants_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _check_grid(sparsity: SparsityConfig, q_len: int, kv_len: int) -> None:
    if q_len != kv_len:
        raise ValueError(
            f"window is for self-attention, but there are {q_len} queries and {kv_len} keys. Use clustered."
        )
    grid = sparsity.grid
    if grid is not None and math.prod(grid) not in (q_len, q_len - total(clipped(sparsity.protected, q_len))):
        raise ValueError(
            f"grid {grid} has {math.prod(grid)} tokens and the call has {q_len}. Give the grid of all the tokens, or "
            "list those outside it in protected."
        )


def _check_plan(plan: Plan, q: Tensor, k: Tensor) -> None:
    if plan.q_order is None or plan.k_order is None:
        return
    planned, given = (plan.q_order.shape[2], plan.k_order.shape[2]), (q.shape[2], k.shape[2])
    if plan.made_for is not None:
        planned, given = plan.made_for.unprotected(*planned), plan.sparsity.unprotected(*given)
    for side, (name, order, x) in enumerate((("q", plan.q_order, q), ("k", plan.k_order, k))):
        if x.shape[0] % max(1, order.shape[0]) or order.shape[1] != x.shape[1] or planned[side] != given[side]:
            raise ValueError(
                f"The plan is for a {name} of (batch, heads, tokens) = {tuple(order.shape)}, and this one is "
                f"{tuple(x.shape[:3])}. Make a plan for each latent, with Sparsity.plan."
            )


def _check_mask(mask: Tensor, q: Tensor, k: Tensor) -> None:
    if not (isinstance(mask, Tensor) and (mask.dtype == torch.bool or mask.is_floating_point())):
        raise ValueError("mask must be a tensor: bool, True where a key is visible, or a float bias on the logits.")
    full = (*q.shape[:3], k.shape[2])
    if mask.ndim > 4 or any(size not in (1, due) for size, due in zip(mask.shape[::-1], full[::-1], strict=False)):
        raise ValueError(f"mask is {tuple(mask.shape)}. It must broadcast to (batch, heads, q_len, kv_len) = {full}.")
    if mask.device != q.device:
        raise ValueError(f"mask is on {mask.device} and q on {q.device}. Move them to one device.")
