"""One attention call, as a run sees it: its tensors, and where in the pass it was made."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..kernels.spec.call import Call
from ..kernels.spec.sparsity import SparsityConfig
from .causes import Cause
from .plan_cache import Latents
from .tokens import Span, TokenLayout


class AttentionCall:
    """q is (batch, heads, q_len, head_dim), as in PyTorch. A pipeline with another layout subclasses this."""

    may_quantize = True
    needs_float32 = False
    unknown_keyword: str | None = None  # a keyword that may change what attention means, such as a causal flag
    workspace: int | None = None  # as in the kernels' `Call`

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, scale: float | None = None) -> None:
        self.q, self.k, self.v, self.mask, self.scale = q, k, v, mask, scale
        self.heads, self.q_len, self.head_dim = q.shape[-3:]
        self.kv_len = k.shape[-2]

    def signature(self) -> tuple[object, ...]:
        """A key that is equal for calls that the kernels would accept or refuse alike."""
        q, k, v, mask = self.q, self.k, self.v, self.mask
        mask_kind = None if mask is None else (mask.shape, mask.dtype)
        return q.shape, k.shape, v.shape, self.heads, q.dtype, k.dtype, v.dtype, q.device, q.requires_grad, mask_kind

    def to_kernel_call(self, precision: str, sparsity: SparsityConfig | None) -> Call:
        inputs, scale = self._heads_first(), self.scale
        return Call(*inputs, scale=scale, precision=precision, sparsity=sparsity, audit=True, workspace=self.workspace)

    def from_kernel_output(self, out: Tensor) -> Tensor:
        return out

    def _heads_first(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        return self.q, self.k, self.v, self.mask


@dataclass
class Forward:
    """One evaluation of the model. Several GPUs may each run one at the same time."""

    step: int
    why_dense: Cause | None  # why the schedule keeps this step dense, if it does
    latents: Latents | None  # None if none of this forward's calls needs a plan
    sparse_calls: Counter[Hashable] = field(default_factory=Counter)  # counted by layer and length


class CallSite(NamedTuple):
    forward: Forward
    layer: int | None  # None outside the model's blocks
    tokens: TokenLayout | Cause  # a layout for the main attention; for any other call, its kind
    emphasised: tuple[Span, ...] = ()  # the keys whose logits the call's mask raises or lowers
    other_backend: bool = False  # without Winnow the call would go to Sage or the like, not to PyTorch
