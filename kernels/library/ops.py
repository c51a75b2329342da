"""The library's calls as `torch.library` ops, which `torch.compile` keeps whole. Eager calls skip their dispatch."""

import zlib
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ..pipeline.orders import natural_plan
from ..spec.call import Call, Result, Sink
from ..spec.precision import Quantized
from ..spec.sparsity import Plan, SparsityConfig, checked_block_size
from .eager import eager_blocks, eager_plan, eager_quantized, eager_sink, empty_quantized, run_eager
from .stats import Stats, stats_of

# ComfyUI imports the pack under its path. Beside an installed copy, one name for both would replace the first's ops.
NAMESPACE = "winnow" if __name__.startswith("winnow_attention.") else f"winnow_{zlib.crc32(__name__.encode()):x}"


def traced_attention(
    call: Call, sparsity: SparsityConfig | Plan | None, strict: bool
) -> tuple[Tensor, Tensor, Stats | None]:
    plan, sparsity = (sparsity, sparsity.sparsity) if isinstance(sparsity, Plan) else (None, sparsity)
    # The op cannot renumber orders whose tokens have moved, so such a call plans for itself.
    orders = (None, None) if plan is None or plan.made_for is not None else (plan.q_order, plan.k_order)
    options = call.causal, call.scale, call.precision, call.return_lse, call.audit, strict
    out, lse, stats = _attention(call.q, call.k, call.v, call.mask, *orders, *options, *_flatten(call, sparsity))
    return out, lse, Stats(stats[0], stats[1]) if call.audit else None


def traced_blocks(call: Call, lut: Tensor, counts: Tensor | None, block_size: Sequence[int]) -> Tensor:
    options = [*block_size], call.scale, call.precision
    return _block_sparse(call.q, call.k, call.v, lut, counts, *options, *(call.scales or (None, None)))


def traced_sink(call: Call, window_length: int | None) -> Result:
    assert call.sink is not None
    out, lse, row_sum = _sink(call.q, call.k, call.v, *call.sink, window_length, call.causal, call.scale)
    return Result(out, lse, row_sum=row_sum)


def traced_quantized(x: Tensor, granularity: str) -> Quantized:
    return Quantized(*_quantize(x, granularity))


def traced_plan(call: Call, sparsity: SparsityConfig) -> Plan:
    if not sparsity.needs_plan:
        return Plan(sparsity)
    options = call.mask, call.scale, call.precision
    return Plan(sparsity, *_plan(call.q, call.k, call.v, *options, *_flatten(call, sparsity)))


def _flatten(call: Call, sparsity: SparsityConfig | None) -> tuple[Any, ...]:
    """The sparsity, then the scales of the call's q and k, in the types that an op can take."""
    scales = call.scales or (None, None)
    if sparsity is None:
        return None, 1.0, 0.0, [], [], [], [], *scales
    bounds = [bound for span in sparsity.protected for bound in span]
    key_bounds = [bound for span in sparsity.protected_keys for bound in span]
    block_size, grid = [*sparsity.block_size], list(sparsity.grid or ())
    return sparsity.method, sparsity.density, sparsity.limit, block_size, grid, bounds, key_bounds, *scales


def _unflatten(
    method: str, density: float, limit: float, block_size: list[int], grid: list[int], *bounds: list[int]
) -> SparsityConfig:
    spans = (tuple(zip(flat[::2], flat[1::2], strict=True)) for flat in bounds)
    shape = (grid[0], grid[1], grid[2]) if grid else None
    return SparsityConfig(method, density, limit, checked_block_size(block_size), shape, *spans)


@torch.library.custom_op(f"{NAMESPACE}::attention", mutates_args=())
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, q_order: Tensor | None, k_order: Tensor | None,
    causal: bool, scale: float | None, precision: str, return_lse: bool, return_stats: bool, strict: bool,
    method: str | None, density: float, limit: float, block_size: list[int], grid: list[int], bounds: list[int],
    key_bounds: list[int], q_scale: Tensor | None, k_scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the output, the log-sum-exp and the stats. The last two are empty unless they are asked for."""
    sparsity = None if method is None else _unflatten(method, density, limit, block_size, grid, bounds, key_bounds)
    plan = None if sparsity is None else Plan(sparsity, q_order, k_order)
    options = mask, causal, scale, precision, sparsity, return_lse, plan
    call = Call(q, k, v, *options, audit=return_stats, scales=_scales(q_scale, k_scale))
    result = run_eager(call, strict)
    lse = cast(Tensor, result.lse) if return_lse else _empty_lse(q, False)
    return result.out, lse, torch.stack(stats_of(call, result)) if return_stats else _empty_stats(q, False)


@_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *options: object) -> tuple[Tensor, Tensor, Tensor]:
    return_lse, return_stats = map(bool, options[6:8])
    return empty_out(q, v), _empty_lse(q, return_lse), _empty_stats(q, return_stats)


@torch.library.custom_op(f"{NAMESPACE}::block_sparse_attention", mutates_args=())
def _block_sparse(
    q: Tensor, k: Tensor, v: Tensor, lut: Tensor, counts: Tensor | None,
    block_size: list[int], scale: float | None, precision: str, q_scale: Tensor | None, k_scale: Tensor | None,
) -> Tensor:  # fmt: skip
    call = Call(q, k, v, scale=scale, precision=precision, scales=_scales(q_scale, k_scale))
    return eager_blocks(call, lut, counts, block_size)


@_block_sparse.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *options: object) -> Tensor:
    return empty_out(q, v)


@torch.library.custom_op(f"{NAMESPACE}::plan", mutates_args=())
def _plan(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, precision: str,
    method: str | None, density: float, limit: float, block_size: list[int], grid: list[int], bounds: list[int],
    key_bounds: list[int], q_scale: Tensor | None, k_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    assert method is not None
    sparsity = _unflatten(method, density, limit, block_size, grid, bounds, key_bounds)
    scales = _scales(q_scale, k_scale)
    plan = eager_plan(Call(q, k, v, mask, scale=scale, precision=precision, sparsity=sparsity, scales=scales))
    plan = natural_plan(sparsity, q, k) if plan.q_order is None else plan  # a graph cannot return None for a tensor
    assert plan.q_order is not None and plan.k_order is not None
    return plan.q_order, plan.k_order


@_plan.register_fake
def _(q: Tensor, k: Tensor, *options: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape[:3], dtype=torch.int32), k.new_empty(k.shape[:3], dtype=torch.int32)


@torch.library.custom_op(f"{NAMESPACE}::sink_attention", mutates_args=())
def _sink(
    q: Tensor, k: Tensor, v: Tensor, prefix_k: Tensor, prefix_v: Tensor, bias: Tensor | None, normalize: bool,
    window_length: int | None, causal: bool, scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    call = Call(q, k, v, causal=causal, scale=scale, return_lse=True, sink=Sink(prefix_k, prefix_v, bias, normalize))
    result = eager_sink(call, window_length)
    assert result.lse is not None
    return result.out, result.lse, _empty_lse(q, False) if result.row_sum is None else result.row_sum


@_sink.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *options: object) -> tuple[Tensor, Tensor, Tensor]:
    out, normalize = empty_out(q, v), options[3]
    return out if normalize else out.float(), _empty_lse(q, True), _empty_lse(q, not normalize)


@torch.library.custom_op(f"{NAMESPACE}::quantize_fp8", mutates_args=())
def _quantize(x: Tensor, granularity: str) -> tuple[Tensor, Tensor]:
    values, scale = eager_quantized(x, granularity)
    return values, scale


_quantize.register_fake(lambda x, granularity: tuple(empty_quantized(x, granularity)))


def _scales(q_scale: Tensor | None, k_scale: Tensor | None) -> tuple[Tensor, Tensor] | None:
    return None if q_scale is None or k_scale is None else (q_scale, k_scale)


def empty_out(q: Tensor, v: Tensor) -> Tensor:
    return v.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)


def _empty_lse(q: Tensor, wanted: bool) -> Tensor:
    return q.new_empty(q.shape[:3] if wanted else (0,), dtype=torch.float32)


def _empty_stats(q: Tensor, wanted: bool) -> Tensor:
    return q.new_empty((2, *q.shape[:2]) if wanted else (0,), dtype=torch.float32)
