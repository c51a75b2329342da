"""A self-attention layer whose three stages read one another's memory in place."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..spec.call import check_choices
from ..spec.sparsity import Plan, SparsityConfig
from .api import attention


class FusedSelfAttention(nn.Module):
    """One packed QKV product, attention on views of it, and the output projection.

    Its parameters are named as `nn.MultiheadAttention`'s are, so either loads the other's state dict. A call that
    needs gradients, dropout or float32 runs dense in PyTorch.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        bias: bool = True,
        dropout: float = 0.0,
        causal: bool = False,
        precision: str = "16-bit",
        sparsity: SparsityConfig | Plan | None = None,
    ) -> None:
        super().__init__()
        if not (isinstance(dim, int) and isinstance(heads, int) and 0 < heads <= dim and dim % heads == 0):
            raise ValueError(f"dim is {dim!r} and heads {heads!r}. Give whole numbers, with dim a multiple of heads.")
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout is {dropout!r}. Give a probability, from 0 to 1.")
        check_choices(precision, sparsity)
        self.dim, self.heads, self.dropout, self.causal = dim, heads, dropout, causal
        self.precision, self.sparsity = precision, sparsity
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * dim, dim)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * dim)) if bias else None
        self.out_proj = nn.Linear(dim, dim, bias=bias)

    @classmethod
    def from_torch(
        cls,
        mha: nn.MultiheadAttention,
        *,
        causal: bool = False,
        precision: str = "16-bit",
        sparsity: SparsityConfig | Plan | None = None,
    ) -> "FusedSelfAttention":
        """With a copy of `mha`'s weights, its dropout and its mode. The batch comes first, whatever `mha` had."""
        _check_convertible(mha)
        with torch.device("meta"):
            module = cls(
                mha.embed_dim, mha.num_heads, dropout=mha.dropout, causal=causal, precision=precision, sparsity=sparsity
            )
        for name in dict(module.named_parameters()):
            owner, _, field = name.rpartition(".")
            given = getattr(mha.get_submodule(owner), field)
            copy = None if given is None else nn.Parameter(given.detach().clone(), given.requires_grad)
            setattr(module.get_submodule(owner), field, copy)
        return module.train(mha.training)

    def forward(self, x: Tensor) -> Tensor:
        """(batch, tokens, dim), in and out."""
        if x.ndim != 3 or x.shape[2] != self.dim:
            raise ValueError(f"x is {tuple(x.shape)}. It must be (batch, tokens, {self.dim}).")
        packed = F.linear(x, self.in_proj_weight, self.in_proj_bias)
        q, k, v = packed.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        if self.training and self.dropout:
            out = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=self.causal)
        else:
            out = attention(q, k, v, causal=self.causal, precision=self.precision, sparsity=self.sparsity)
        return self.out_proj(out.transpose(1, 2).flatten(2))

    def extra_repr(self) -> str:
        names = ("dim", "heads", "dropout", "causal", "precision", "sparsity")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def _check_convertible(mha: nn.MultiheadAttention) -> None:
    if not isinstance(mha, nn.MultiheadAttention):
        raise ValueError(f"from_torch takes an nn.MultiheadAttention, not {type(mha).__name__}.")
    refused = {
        "kdim or vdim": not mha.kdim == mha.vdim == mha.embed_dim,
        "add_bias_kv": mha.bias_k is not None,
        "add_zero_attn": mha.add_zero_attn,
        "a forward of its own": type(mha).forward is not nn.MultiheadAttention.forward or "forward" in vars(mha),
    }
    if found := [option for option, is_set in refused.items() if is_set]:
        raise ValueError(f"This layer has {' and '.join(found)}, which FusedSelfAttention lacks. Keep it in PyTorch.")
