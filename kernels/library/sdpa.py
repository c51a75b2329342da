"""`attention` behind PyTorch's signature."""

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

from ..spec.call import check_choices
from ..spec.sparsity import Plan, SparsityConfig
from .api import attention
from .eager import refuse


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: str = "16-bit",
    sparsity: SparsityConfig | Plan | None = None,
    strict: bool = False,
) -> Tensor:
    """A drop-in for PyTorch's function. The last three keywords are those of `attention`.

    A call that `attention` cannot express goes to PyTorch unchanged, and gets PyTorch's result or its error.
    """
    check_choices(precision, sparsity)
    if reason := _why_inexpressible(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa):
        refuse(reason, strict, is_sparse=sparsity is not None)
        return pytorch_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    mask = attn_mask
    if mask is not None and query.ndim > 4 and mask.ndim > 3:
        mask = _with_one_batch_axis(mask.expand(*query.shape[:-3], -1, -1, -1))
    q, k, v = (_with_one_batch_axis(x) for x in (query, key, value))
    out = attention(
        q, k, v, mask=mask, causal=is_causal, scale=scale, precision=precision, sparsity=sparsity, strict=strict
    )
    out = out.reshape(*query.shape[:-1], value.shape[-1])
    return out.contiguous() if query.is_contiguous() else out  # as PyTorch's is, so that a caller's `view` still works


def _with_one_batch_axis(x: Tensor) -> Tensor:
    return x.flatten(0, -4) if x.ndim > 3 else x[(None,) * (4 - x.ndim)]


def _why_inexpressible(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool, enable_gqa: bool
) -> str | None:
    tensors = [x for x in (q, k, v, mask) if x is not None]
    if dropout_p:
        return "it has dropout"
    if any(x.is_nested or type(x).__name__ == "CausalBias" for x in tensors):
        return "it has a nested tensor or a CausalBias"
    if is_causal and mask is not None:
        return "it has both attn_mask and is_causal"
    matching = -3 if enable_gqa else -2  # the axes before this one must agree
    same_axes = (
        -matching <= q.ndim == k.ndim and q.shape[:matching] == k.shape[:matching] and k.shape[:-1] == v.shape[:-1]
    )
    if not same_axes or (mask is not None and mask.ndim > q.ndim):
        return "the batch or the heads of its query, key, value and mask differ"
    return None
