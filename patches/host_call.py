"""ComfyUI's attention arguments, and their translation to and from the kernels' layout."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.call import Call
from ..kernels.sparsity import Plan, Sparsity


class HostCall:
    """One call to the host's attention, bound as its backends bind it. Binding reads shapes only, so it is cheap.

    q, k and v are (batch, tokens, heads * head_dim), or (batch, heads, tokens, head_dim) with `skip_reshape`.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **kwargs: Any,
    ) -> None:
        self.q, self.k, self.v, self.heads, self.mask = q, k, v, heads, mask
        self.skip_reshape, self.skip_output_reshape = skip_reshape, skip_output_reshape
        self.keywords = kwargs
        self.scale: float | None = kwargs.get("scale")
        self.needs_float32 = attn_precision == torch.float32
        self.may_quantize = kwargs.get("low_precision_attention", True) is not False
        token_axis = 2 if skip_reshape else 1
        self.q_len, self.kv_len = q.shape[token_axis], k.shape[token_axis]

    def signature(self) -> tuple[object, ...]:
        """What calls have in common when the kernels would accept or refuse them alike."""
        q, k, v, mask = self.q, self.k, self.v, self.mask
        mask_kind = None if mask is None else (mask.shape, mask.dtype)
        return q.shape, k.shape, v.shape, self.heads, q.dtype, k.dtype, v.dtype, q.device, q.requires_grad, mask_kind

    def to_kernel_call(self, precision: str, sparsity: Sparsity | Plan | None) -> Call:
        q, k, v, mask = self.q, self.k, self.v, self.mask
        if not self.skip_reshape:
            head_dim = q.shape[-1] // self.heads
            # Splitting by head_dim lets k and v have fewer heads; flattening first takes SD3's 4-D v.
            q, k, v = (x.flatten(2).unflatten(2, (-1, head_dim)).transpose(1, 2) for x in (q, k, v))
        if mask is not None and mask.ndim == 2:  # (q_len, kv_len)
            mask = mask[None, None]
        elif mask is not None and mask.ndim == 3:  # (batch, q_len or 1, kv_len)
            mask = mask[:, None]
        return Call(q, k, v, mask=mask, scale=self.scale, precision=precision, sparsity=sparsity, audit=True)

    def to_host_output(self, out: Tensor) -> Tensor:
        """From (batch, heads, tokens, head_dim) over token-major memory, so merging the heads copies nothing."""
        return out if self.skip_output_reshape else out.transpose(1, 2).flatten(2)
