"""The library's functions. Tensors are (batch, heads, tokens, head_dim) with any strides, and are never written to."""

from typing import Any

from torch import Tensor

from . import pipeline
from .call import Call, Result, check_inputs
from .fallback import run_in_pytorch
from .patterns import read_pattern
from .planner import make_plan
from .sparsity import BLOCK_SIZES, Plan, Sparsity, checked_block_size
from .support import dtype_refusal, refusal


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    precision: str = "16-bit",
    sparsity: Sparsity | Plan | None = None,
    return_lse: bool = False,
    strict: bool = False,
) -> Any:
    """What `scaled_dot_product_attention` computes; fewer k/v heads is GQA. With `return_lse`, (out, lse).

    A call that the kernels cannot take runs dense in PyTorch, or with `strict` raises ValueError with the reason.
    """
    result = _run(Call(q, k, v, mask, causal, scale, precision, sparsity, return_lse), strict)
    return (result.out, result.lse) if return_lse else result.out


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lut: Tensor,
    *,
    block_size: tuple[int, int] = BLOCK_SIZES[0],
    counts: Tensor | None = None,
    scale: float | None = None,
    precision: str = "16-bit",
) -> Tensor:
    """Attention in which each query block sees only the key blocks in its row of `lut`.

    `lut` is int32 (batch, heads, query blocks, kept). `counts`, (batch, heads, query blocks), says how many entries of
    each row are used. A query block with none gives zeros.
    """
    check_inputs(q, k, v)
    pattern = read_pattern(q, k, lut, counts, checked_block_size(block_size))
    return _run(Call(q, k, v, scale=scale, precision=precision, pattern=pattern), strict=False).out


def unsupported_reason(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> str | None:
    """Why `attention` would run these arguments in PyTorch, or None if the kernels take them."""
    options.pop("strict", None)
    return _reason(Call(q, k, v, **options))


def plan(q: Tensor, k: Tensor, v: Tensor, sparsity: Sparsity, mask: Tensor | None, scale: float | None) -> Plan:
    """For `Sparsity.plan`. A call that will run dense in PyTorch needs no orders."""
    call = Call(q, k, v, mask, scale=scale, sparsity=sparsity)
    return make_plan(call) if _reason(call) is None else Plan(sparsity)


def _reason(call: Call) -> str | None:
    return refusal(call) or dtype_refusal(call.q.dtype)


def _run(call: Call, strict: bool) -> Result:
    reason = _reason(call)
    if reason is None:
        return pipeline.run(call)
    if strict:
        raise ValueError(f"Winnow's kernels cannot run this call: {reason}. Without strict=True it runs in PyTorch.")
    return run_in_pytorch(call)
