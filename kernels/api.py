"""The library's functions. Tensors are (batch, heads, tokens, head_dim) with any strides, and are never written to."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import ops
from .call import Call, make_call
from .quantized import Quantized
from .quantizer import check_quantizable
from .serve import fall_back, serve, serve_blocks, serve_plan, serve_quantized, serve_sink, why_unsupported
from .sink_checks import checked_sink, checked_window_length
from .sparsity import BLOCK_SIZES, Plan, Sparsity


def attention(
    q: Tensor | Quantized,
    k: Tensor | Quantized,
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
    call = make_call(
        q, k, v, mask=mask, causal=causal, scale=scale, precision=precision, sparsity=sparsity, return_lse=return_lse
    )
    if not torch.compiler.is_compiling():
        result = serve(call, strict)
    elif call.wants_gradients:
        result = fall_back(call, "the kernels compute no gradients", strict)
    else:
        result = ops.traced_attention(call, strict)
    return (result.out, result.lse) if return_lse else result.out


def block_sparse_attention(
    q: Tensor | Quantized,
    k: Tensor | Quantized,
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
    call = make_call(q, k, v, scale=scale, precision=precision)
    return (ops.traced_blocks if _is_traced(call) else serve_blocks)(call, lut, counts, block_size)


def sink_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    prefix: Sequence[Tensor],
    bias: Tensor | Sequence[float] | float | None = None,
    window_length: int | None = None,
    causal: bool = False,
    scale: float | None = None,
    normalize: bool = True,
) -> Any:
    """One softmax over `prefix`, a (k, v) of its own, and the window k, v. Returns (out, lse).

    The window's logits get `bias`, one a head. Its keys from `window_length` on are hidden, and with `causal` key j is
    hidden from query i when j > i. The prefix is never hidden. Without `normalize` it returns (numerator, lse,
    row_sum), all float32, where numerator / row_sum[..., None] is out.
    """
    sink = checked_sink(q, k, v, prefix, bias, normalize)
    call = Call(q, k, v, causal=causal, scale=scale, return_lse=True, sink=sink)
    result = (ops.traced_sink if _is_traced(call) else serve_sink)(call, checked_window_length(window_length))
    return (result.out, result.lse) if normalize else (result.out, result.lse, result.row_sum)


def quantize_fp8(x: Tensor, granularity: str = "token") -> Quantized:
    """A q or k in e4m3, with a scale for each "token" or each "head". It keeps no gradient."""
    check_quantizable(x, granularity)
    return (ops.traced_quantized if torch.compiler.is_compiling() else serve_quantized)(x.detach(), granularity)


def unsupported_reason(q: Tensor | Quantized, k: Tensor | Quantized, v: Tensor, **options: Any) -> str | None:
    """Why `attention` would run these arguments in PyTorch, or None if the kernels take them."""
    options.pop("strict", None)
    return why_unsupported(make_call(q, k, v, **options))


def plan(
    q: Tensor | Quantized,
    k: Tensor | Quantized,
    v: Tensor,
    sparsity: Sparsity,
    mask: Tensor | None,
    scale: float | None,
) -> Plan:
    """For `Sparsity.plan`."""
    call = make_call(q, k, v, mask=mask, scale=scale, sparsity=sparsity)
    return ops.traced_plan(call) if torch.compiler.is_compiling() else serve_plan(call)


def _is_traced(call: Call) -> bool:
    """The ops have no backward, so torch.compile traces PyTorch's path for a call that needs one."""
    return torch.compiler.is_compiling() and not call.wants_gradients
