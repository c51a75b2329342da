"""ComfyUI's attention arguments, and their translation to and from the kernels' layout."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..sampling.call import AttentionCall

AttentionFn = Callable[..., Tensor]  # one of ComfyUI's attention backends
Override = Callable[..., Tensor]  # takes a backend, then the backend's arguments

SLOT = "optimized_attention_override"  # the option that holds the override

# Any other keyword that is set may change what attention means, as a causal flag, a window or a soft cap would.
KNOWN_KEYWORDS = frozenset(
    {"transformer_options", "_inside_attn_wrapper", "scale", "enable_gqa", "low_precision_attention"}
)


class ComfyCall(AttentionCall):
    """One call to ComfyUI's attention, bound as its backends bind it. Binding reads shapes only, so it is cheap.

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
        self.attn_precision, self.keywords, self.scale = attn_precision, kwargs, kwargs.get("scale")
        if not kwargs.keys() <= KNOWN_KEYWORDS:
            others = sorted(kwargs.keys() - KNOWN_KEYWORDS)
            given = (name for name in others if kwargs[name] is not None and kwargs[name] is not False)
            self.unknown_keyword = next(given, None)
        self.needs_float32 = attn_precision is torch.float32
        self.may_quantize = kwargs.get("low_precision_attention", True) is not False
        shape, token_axis = q.shape, 2 if skip_reshape else 1
        self.q_len, self.kv_len = shape[token_axis], k.shape[token_axis]
        self.head_dim = shape[-1] if skip_reshape else shape[-1] // heads

    @property
    def layout(self) -> dict[str, bool]:
        """The keywords that say how the inputs and the output are laid out."""
        return {"skip_reshape": self.skip_reshape, "skip_output_reshape": self.skip_output_reshape}

    @property
    def masks_each_query(self) -> bool:
        return self.mask is not None and self.mask.ndim > 1 and self.mask.shape[-2] > 1

    def biased(self, key_bias: Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments of this call with `key_bias`, (kv_len,), added to its logits."""
        mask, bias = self._full_mask(), key_bias.to(self.q.dtype)[None, None, None]
        if mask is not None:
            bias = bias.where(mask, -math.inf) if mask.dtype == torch.bool else (mask + bias).to(mask.dtype)
        keywords = self.keywords | self.layout | {"mask": bias, "attn_precision": self.attn_precision}
        return (self.q, self.k, self.v, self.heads), keywords

    def from_kernel_output(self, out: Tensor) -> Tensor:
        """The kernels write token-major memory, so merging the heads copies nothing."""
        return out if self.skip_output_reshape else out.transpose(1, 2).flatten(2)

    def _heads_first(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        q, k, v = self.q, self.k, self.v
        if not self.skip_reshape:
            # Splitting by head_dim lets k and v have fewer heads; flattening first takes SD3's 4-D v.
            q, k, v = (x.flatten(2).unflatten(2, (-1, self.head_dim)).transpose(1, 2) for x in (q, k, v))
        return q, k, v, self._full_mask()

    def _full_mask(self) -> Tensor | None:
        """With axes that broadcast to (batch, heads, q_len, kv_len). ComfyUI's 3-D masks lack the heads."""
        return self.mask[:, None] if self.mask is not None and self.mask.ndim == 3 else self.mask


def put_override(options: dict[str, Any], override: Override | None) -> None:
    """Without an override the slot must be absent: ComfyUI calls whatever is in it."""
    options[SLOT] = override
    if override is None:
        del options[SLOT]


def pass_through(
    previous: Override | None, backend: AttentionFn, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    """Run the call exactly as it would have run without Winnow."""
    return backend(*args, **kwargs) if previous is None else previous(backend, *args, **kwargs)
