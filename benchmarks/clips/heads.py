"""What the studies ask about each head of a sparse call: its true error, and its kind of order."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...cli.bench.reference import detail_of
from .jobs import Job
from .scoring import SparseCall

KINDS = ("given", "cubes", "clustered")
FOLLOWS = 0.9  # An order is of a fixed kind if this share of its tokens have the successor that they have in it.


def true_error(call: SparseCall, protected: int) -> Tensor:
    """(seeds, heads): the audit's measure, taken on every row that is not protected."""
    q, k, v = call.qkv
    mean, dtype = v.float().mean(2, keepdim=True), torch.float16 if v.is_cuda else torch.float32
    # With v centred, float16's rounding is small against what varies.
    exact = F.scaled_dot_product_attention(q[:, :, protected:].to(dtype), k.to(dtype), (v - mean).to(dtype)) + mean
    return (call.out[:, :, protected:] - exact).norm(dim=(2, 3)) / detail_of(exact, v[:, :, protected:].float())


def kind_of_order(order: Tensor, job: Job) -> Tensor:
    """(seeds, heads): an index into KINDS, read from the queries' order (seeds, heads, tokens)."""
    given = torch.arange(job.tokens, device=order.device)
    place = torch.cartesian_prod(*(given[:n] for n in job.grid))
    morton = torch.stack(
        [(place[:, axis] >> bit & 1) << (3 * bit + 2 - axis) for bit in range(10) for axis in range(3)]
    )
    in_cubes = torch.cat([given[: job.prompt_tokens], job.prompt_tokens + morton.sum(0).argsort()])
    follows = [(fixed.argsort()[order.long()].diff() == 1).float().mean(2) > FOLLOWS for fixed in (given, in_cubes)]
    return torch.where(follows[0], 0, torch.where(follows[1], 1, 2))
