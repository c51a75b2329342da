"""The library's functions. Tensors are (batch, heads, tokens, head_dim) with any strides, and are never written to."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..spec.call import Call, Sink, check_choices, check_inputs, make_call
from ..spec.precision import Quantized
from ..spec.sparsity import BLOCK_SIZES, PRESETS, Plan, SparsityConfig, preset
from . import ops
from .autocast import autocast_inputs
from .eager import (
    check_quantizable,
    eager_blocks,
    eager_plan,
    eager_quantized,
    eager_sink,
    fall_back,
    run_eager,
    why_unsupported,
)
from .stats import Stats, stats_of


@dataclass(frozen=True)
class Sparsity(SparsityConfig):
    """Each block of queries attends to the share `density` of the keys, chosen by `method`.

    A head whose audited error is over `error_limit` gets more keys; 0 turns that guard off. The queries of the
    `protected` (start, stop) token spans attend densely, and their keys are always kept, on top of `density`.
    `protected_keys` are kept in the same way, and protect no query.
    `block_size` is for "sla" and "window", which keep whole blocks of keys.
    `grid` is the (frames, rows, columns) of all the tokens, or of those that are not protected.
    """

    def __post_init__(self) -> None:
        """Checking the spans and the grid would tie a compiled graph to one length, so there the op checks them."""
        unchecked: dict[str, Any] = {}
        if torch.compiler.is_dynamo_compiling():
            unchecked = {name: tuple(map(tuple, getattr(self, name))) for name in ("protected", "protected_keys")}
            unchecked["grid"] = self.grid and tuple(self.grid)
        for name in unchecked:
            object.__setattr__(self, name, None if name == "grid" else ())
        super().__post_init__()
        for name, value in unchecked.items():
            object.__setattr__(self, name, value)

    @classmethod
    def preset(cls, quality: str, **fields: Any) -> "Sparsity":
        """The density and error limit of the node's "draft", "balanced" or "high". `fields` win over them."""
        if quality not in list(PRESETS):
            raise ValueError(f"quality cannot be {quality!r}. Choose one of: {', '.join(PRESETS)}.")
        density, error_limit = preset(quality, fields.get("method", cls.method))
        return cls(**{"density": density, "error_limit": error_limit or None, **fields})

    def plan(
        self,
        q: Tensor | Quantized,
        k: Tensor | Quantized,
        v: Tensor,
        *,
        mask: Tensor | None = None,
        scale: float | None = None,
        precision: str = "16-bit",
    ) -> Plan:
        """Token orders for these inputs, to pass as `sparsity` for them and for the same layer's next few steps.

        Given a call's own keywords, it is the plan that the call would make for itself.
        """
        q, k, v, mask = autocast_inputs(q, k, v, mask)
        options = {"mask": mask, "scale": scale, "precision": precision}
        if torch.compiler.is_compiling():
            return ops.traced_plan(make_call(q, k, v, **options), self)
        return eager_plan(make_call(q, k, v, sparsity=self, **options))


def attention(
    q: Tensor | Quantized,
    k: Tensor | Quantized,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    precision: str = "16-bit",
    sparsity: SparsityConfig | Plan | None = None,
    return_lse: bool = False,
    strict: bool = False,
    return_stats: bool = False,
) -> Any:
    """What `scaled_dot_product_attention` computes; fewer k/v heads is GQA.

    `return_lse` and `return_stats` add to what is returned, up to (out, lse, stats).
    A call that the kernels cannot take runs dense in PyTorch, or with `strict` raises ValueError with the reason.
    """
    q, k, v, mask = autocast_inputs(q, k, v, mask)
    options = {"mask": mask, "causal": causal, "scale": scale, "precision": precision, "return_lse": return_lse}
    lse: Tensor | None
    stats: Stats | None
    # A traced call leaves its sparsity for the op to check, which lets the spans and the grid stay symbolic.
    if torch.compiler.is_compiling() and _is_traced(call := make_call(q, k, v, audit=return_stats, **options)):
        check_choices(precision, sparsity)
        out, lse, stats = ops.traced_attention(call, sparsity, strict)
    else:
        call = make_call(q, k, v, sparsity=sparsity, audit=return_stats, **options)
        is_eager = not torch.compiler.is_compiling()
        result = run_eager(call, strict) if is_eager else fall_back(call, "the kernels compute no gradients", strict)
        out, lse, stats = result.out, result.lse, stats_of(call, result) if return_stats else None
    if return_lse:
        return (out, lse, stats) if return_stats else (out, lse)
    return (out, stats) if return_stats else out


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
    call = make_call(*autocast_inputs(q, k, v), scale=scale, precision=precision)
    return (ops.traced_blocks if _is_traced(call) else eager_blocks)(call, lut, counts, block_size)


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
    q, k, v = autocast_inputs(q, k, v)
    sink = checked_sink(q, k, v, prefix, bias, normalize)
    call = Call(q, k, v, causal=causal, scale=scale, return_lse=True, sink=sink)
    result = (ops.traced_sink if _is_traced(call) else eager_sink)(call, checked_window_length(window_length))
    return (result.out, result.lse) if normalize else (result.out, result.lse, result.row_sum)


def quantize_fp8(x: Tensor, granularity: str = "token") -> Quantized:
    """A q or k in e4m3, with a scale for each "token" or each "head". It keeps no gradient."""
    check_quantizable(x, granularity)
    return (ops.traced_quantized if torch.compiler.is_compiling() else eager_quantized)(x.detach(), granularity)


def unsupported_reason(q: Tensor | Quantized, k: Tensor | Quantized, v: Tensor, **options: Any) -> str | None:
    """Why `attention` would run these arguments in PyTorch, or None if the kernels take them."""
    options = {name: value for name, value in options.items() if name not in ("strict", "return_stats")}
    q, k, v, options["mask"] = autocast_inputs(q, k, v, options.get("mask"))
    return why_unsupported(make_call(q, k, v, **options))


def _is_traced(call: Call) -> bool:
    """The ops have no backward, so torch.compile traces PyTorch's path for a call that needs one."""
    return torch.compiler.is_compiling() and not call.wants_gradients


def checked_sink(q: Tensor, k: Tensor, v: Tensor, prefix: Any, bias: Any, normalize: bool) -> Sink:
    if isinstance(q, Quantized) or isinstance(k, Quantized):
        raise ValueError("sink_attention is 16-bit. For Quantized q and k, use attention and merge_attention.")
    check_inputs(q, k, v)
    if not (isinstance(prefix, (tuple, list)) and len(prefix) == 2 and all(isinstance(x, Tensor) for x in prefix)):
        raise ValueError("prefix must be a pair of tensors, (k, v). For none, give both with no tokens.")
    prefix_k, prefix_v = prefix = autocast_inputs(*prefix)
    due = [(*x.shape[:2], *prefix_k.shape[2:3], x.shape[3]) for x in (k, v)]
    if [tuple(x.shape) for x in prefix] != due:
        raise ValueError(
            f"The prefix is {tuple(prefix_k.shape)} and {tuple(prefix_v.shape)}, and the window {tuple(k.shape)} and "
            f"{tuple(v.shape)}. They may differ only in their tokens."
        )
    if any((x.dtype, x.device) != (q.dtype, q.device) for x in prefix):
        raise ValueError(f"The prefix's type or device is not the window's. Convert it to {q.dtype} on {q.device}.")
    return Sink(prefix_k, prefix_v, None if bias is None else _checked_bias(bias, q), normalize)


def _checked_bias(bias: Any, q: Tensor) -> Tensor:
    problem = f"bias must be a number, or one for each of the {q.shape[1]} heads: (heads,) or (batch, heads)."
    if isinstance(bias, (int, float)):  # copying it to a GPU would wait for the GPU
        return q.new_zeros(q.shape[:2], dtype=torch.float32) + bias
    try:
        return torch.as_tensor(bias, dtype=torch.float32).to(q.device).expand(q.shape[:2])
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(problem) from error


def checked_window_length(length: Any) -> int | None:
    """A length past the window's end hides nothing."""
    if not (length is None or isinstance(length, int)) and hasattr(length, "tolist"):  # a tensor's or NumPy's number
        length = length.tolist()
    if not (length is None or (isinstance(length, int) and length >= 0)):
        raise ValueError(f"window_length is {length!r}. Give the number of the window's keys that count, from 0.")
    return length


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The (out, lse) of one softmax over all the parts' keys: each part counts for exp(its lse - the joint lse).

    A row that saw no key in a part has an lse of minus infinity there, and that part's output for it is not read.
    """
    outs, lses = list(outs), list(lses)
    _check_parts(outs, lses)
    dtype = functools.reduce(torch.promote_types, (out.dtype for out in outs))
    wide = torch.promote_types(dtype, torch.float32)
    parts = torch.stack([lse.to(wide) for lse in lses])
    fully_masked = (parts == -math.inf).all(0)
    parts_or_zeros = parts.masked_fill(fully_masked, 0)  # or the softmax and its gradient would be NaN
    batch, heads, tokens, head_dim = outs[0].shape
    total = outs[0].new_zeros(batch, tokens, heads, head_dim, dtype=wide).transpose(1, 2)
    for out, lse, share in zip(outs, parts, parts_or_zeros.softmax(0), strict=True):
        total.addcmul_(out.masked_fill((lse == -math.inf)[..., None], 0), share[..., None])
    return total.to(dtype), parts_or_zeros.logsumexp(0).masked_fill(fully_masked, -math.inf).float()


def _check_parts(outs: list[Tensor], lses: list[Tensor]) -> None:
    if not outs or len(outs) != len(lses):
        raise ValueError(f"There are {len(outs)} outs and {len(lses)} lses. Give one of each for each part.")
    if not all(isinstance(x, Tensor) and x.is_floating_point() for x in (*outs, *lses)):
        raise ValueError("outs and lses must hold float tensors, as attention(..., return_lse=True) gives them.")
    for part, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        if out.ndim != 4 or out.shape != outs[0].shape or lse.shape != out.shape[:3]:
            raise ValueError(
                f"Part {part} has an out of {tuple(out.shape)} and an lse of {tuple(lse.shape)}. Every out must be "
                "the same (batch, heads, tokens, head_dim), and its lse (batch, heads, tokens)."
            )
        if not out.device == lse.device == outs[0].device:
            raise ValueError(f"Part {part} is not all on {outs[0].device}. Move the parts to one device.")
