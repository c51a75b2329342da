"""The library's functions. Tensors are (batch, heads, tokens, head_dim) with any strides, and are never written to."""

from typing import Any

import torch
from torch import Tensor

from . import ops
from .call import Call, check_inputs, wants_gradients
from .serve import in_pytorch, serve, serve_blocks, serve_plan, why_unsupported
from .sparsity import BLOCK_SIZES, Plan, Sparsity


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
    call = Call(q, k, v, mask, causal, scale, precision, sparsity, return_lse)
    if not torch.compiler.is_compiling():
        result = serve(call, strict)
    elif wants_gradients(q, k, v, mask):
        result = in_pytorch(call, "the kernels compute no gradients", strict)
    else:
        result = ops.traced_attention(call, strict)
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
    if torch.compiler.is_compiling() and not wants_gradients(q, k, v):
        return ops.block_sparse(q, k, v, lut, counts, [*block_size], scale, precision)
    return serve_blocks(q, k, v, lut, counts, block_size, scale, precision)


def unsupported_reason(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> str | None:
    """Why `attention` would run these arguments in PyTorch, or None if the kernels take them."""
    options.pop("strict", None)
    return why_unsupported(Call(q, k, v, **options))


def plan(q: Tensor, k: Tensor, v: Tensor, sparsity: Sparsity, mask: Tensor | None, scale: float | None) -> Plan:
    """For `Sparsity.plan`."""
    call = Call(q, k, v, mask, scale=scale, sparsity=sparsity)
    return ops.traced_plan(call) if torch.compiler.is_compiling() else serve_plan(call)
