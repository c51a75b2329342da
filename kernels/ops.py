"""The library's calls as `torch.library` ops, which `torch.compile` keeps whole. Eager calls skip their dispatch."""

import zlib

import torch
from torch import Tensor

from .call import Call, Result
from .serve import serve, serve_blocks, serve_plan
from .sparsity import Plan, Sparsity, checked_block_size

# ComfyUI imports the pack under its path. Beside an installed copy, one name for both would replace the first's ops.
NAMESPACE = "winnow" if __name__.startswith("winnow_attention.") else f"winnow_{zlib.crc32(__name__.encode()):x}"
Flat = tuple[str | None, float, float, list[int], list[int], list[int]]


def traced_attention(call: Call, strict: bool) -> Result:
    plan = call.sparsity if isinstance(call.sparsity, Plan) else None
    orders = (None, None) if plan is None else (plan.q_order, plan.k_order)
    options = call.causal, call.scale, call.precision, call.return_lse, strict
    return Result(*_attention(call.q, call.k, call.v, call.mask, *orders, *options, *_flatten(call.request)))


def traced_plan(call: Call) -> Plan:
    assert call.request is not None
    if not call.request.needs_plan:
        return Plan(call.request)
    return Plan(call.request, *_plan(call.q, call.k, call.v, call.mask, call.scale, *_flatten(call.request)))


def _flatten(sparsity: Sparsity | None) -> Flat:
    if sparsity is None:
        return None, 1.0, 0.0, [], [], []
    bounds = [bound for span in sparsity.protected for bound in span]
    return sparsity.method, sparsity.density, sparsity.limit, [*sparsity.block_size], list(sparsity.grid or ()), bounds


def _unflatten(
    method: str, density: float, limit: float, block_size: list[int], grid: list[int], bounds: list[int]
) -> Sparsity:
    protected = tuple(zip(bounds[::2], bounds[1::2], strict=True))
    shape = (grid[0], grid[1], grid[2]) if grid else None
    return Sparsity(method, density, limit, checked_block_size(block_size), shape, protected)


@torch.library.custom_op(f"{NAMESPACE}::attention", mutates_args=())
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, q_order: Tensor | None, k_order: Tensor | None,
    causal: bool, scale: float | None, precision: str, return_lse: bool, strict: bool,
    method: str | None, density: float, limit: float, block_size: list[int], grid: list[int], bounds: list[int],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    plan = None
    if method is not None:
        plan = Plan(_unflatten(method, density, limit, block_size, grid, bounds), q_order, k_order)
    out, lse, _ = serve(Call(q, k, v, mask, causal, scale, precision, plan, return_lse), strict)
    return out, lse if return_lse and lse is not None else _empty_lse(q, False)


@_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *options: object) -> tuple[Tensor, Tensor]:
    return _empty_out(q, v), _empty_lse(q, wanted=bool(options[6]))


@torch.library.custom_op(f"{NAMESPACE}::block_sparse_attention", mutates_args=())
def block_sparse(
    q: Tensor, k: Tensor, v: Tensor, lut: Tensor, counts: Tensor | None,
    block_size: list[int], scale: float | None, precision: str,
) -> Tensor:  # fmt: skip
    return serve_blocks(q, k, v, lut, counts, block_size, scale, precision)


@block_sparse.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *options: object) -> Tensor:
    return _empty_out(q, v)


@torch.library.custom_op(f"{NAMESPACE}::plan", mutates_args=())
def _plan(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None,
    method: str | None, density: float, limit: float, block_size: list[int], grid: list[int], bounds: list[int],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    assert method is not None
    sparsity = _unflatten(method, density, limit, block_size, grid, bounds)
    plan = serve_plan(Call(q, k, v, mask, scale=scale, sparsity=sparsity))
    return _or_natural(plan.q_order, q), _or_natural(plan.k_order, k)


@_plan.register_fake
def _(q: Tensor, k: Tensor, *options: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape[:3], dtype=torch.int32), k.new_empty(k.shape[:3], dtype=torch.int32)


def _or_natural(order: Tensor | None, x: Tensor) -> Tensor:
    """A graph cannot return None in place of a tensor."""
    if order is not None:
        return order
    return torch.arange(x.shape[2], dtype=torch.int32, device=x.device).repeat(*x.shape[:2], 1)


def _empty_out(q: Tensor, v: Tensor) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)


def _empty_lse(q: Tensor, wanted: bool) -> Tensor:
    return q.new_empty(q.shape[:3] if wanted else (0,), dtype=torch.float32)
