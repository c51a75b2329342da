"""Attention runs its own `forward` on a group of heads at a time, in a stand-in that has only those heads.

So the rotation, the masks, the gates and the attention call are all ComfyUI's. The output layer follows, by tokens.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .calls import Piece
from .split import Arguments, Job, Split, as_rows, even_slices, joined, joined_in_place, sliced
from .weights import is_linear, stand_in, with_ready_weights, with_rows

Group = Callable[[slice], Callable[[Tensor], Tensor]]  # from a group of heads to the layer that serves it


@dataclass(frozen=True, eq=False, kw_only=True)
class ByHeads(Split):
    heads: str  # the attribute that holds their number
    output: str  # the output layer
    # The layers whose outputs go by heads, each with how many tensors it stacks: 3 for a fused q, k and v.
    projections: Mapping[str, int]
    # The layers that are followed by a norm over all heads, each with that norm and its input. The queries' is first.
    normed: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    head_axes: Mapping[str, int] = field(default_factory=dict)  # of each argument that has a value for each head
    group_tokens: int  # the most in a group, over all its heads

    def groups(self, module: nn.Module, tokens: int) -> int | None:
        count = -(-getattr(module, self.heads) // max(1, self.group_tokens // tokens))
        return count if count > 1 else None

    def sample(self, arguments: Arguments, tokens: int) -> Arguments:
        """A mask is made for the whole sequence. Each group is given it as it is."""
        return {name: value for name, value in super().sample(arguments, tokens).items() if name != "mask"}

    def run(self, job: Job) -> Tensor:
        attended = self._attend(job)
        output = with_ready_weights(nn.Sequential(getattr(job.module, self.output)), attended)
        rows, width = as_rows(attended), next(filter(is_linear, output.modules())).out_features

        def project(piece: slice) -> Tensor:
            return output(rows[..., piece, :])

        if width < rows.shape[-1]:  # There is no room for both, and each piece lands on rows that have been read.
            start_of_rows = rows.flatten()[: rows.shape[-2] * width].view(*rows.shape[:-1], width)
            out = joined(project, rows.shape[-2], job.piece_tokens, start_of_rows)
        else:
            out = joined_in_place(output, project, rows, job.piece_tokens)
        return out.view(*attended.shape[:-1], width)

    def _attend(self, job: Job) -> Tensor:
        """The input of the output layer."""
        heads = getattr(job.module, self.heads)
        module = with_ready_weights(job.module, self.main_input(job.arguments), skip=[self.output])
        normed = {
            name: _normed(getattr(module, name), getattr(module, norm), job.arguments[source], job.piece_tokens)
            for name, (norm, source) in self.normed.items()
        }
        groups: dict[str, Group] = {name: _columns(values, heads) for name, values in normed.items()}
        for name, stacked in self.projections.items():
            if (layer := getattr(module, name)) is not None:
                groups[name] = _projection(layer, heads, stacked)
        done = dict.fromkeys([self.output, *(norm for norm, _ in self.normed.values())], _unchanged)
        # A group's output takes the place of its queries, once attention has returned and needs them no more.
        out = next(iter(normed.values()), None)
        for group in even_slices(heads, job.groups):
            count = group.stop - group.start
            part = stand_in(module, **{name: layer(group) for name, layer in groups.items()}, **done)
            setattr(part, self.heads, count)
            result = part.forward(**sliced(job.arguments, self.head_axes, group) | job.options_for(Piece(heads=heads)))
            if out is None:
                out = result.new_empty(*result.shape[:-1], result.shape[-1] // count * heads)
            _as_words(_of_heads(out, heads, group)).copy_(_as_words(result))
            del part, result
        assert out is not None
        return out


def _normed(layer: nn.Module, norm: nn.Module, x: Tensor, piece_tokens: int) -> Tensor:
    rows = as_rows(x)
    return joined(lambda piece: norm(layer(rows[..., piece, :])), rows.shape[-2], piece_tokens).view(*x.shape[:-1], -1)


def _columns(values: Tensor, heads: int) -> Group:
    return lambda group: lambda x: _of_heads(values, heads, group)


def _projection(layer: Any, heads: int, stacked: int) -> Group:
    """Multiplies by a group's rows of the weight. A layer whose weight cannot be split runs whole, once."""
    width, whole = layer.out_features // stacked, list[Tensor]()
    head_dim = width // heads

    def for_group(group: slice) -> Callable[[Tensor], Tensor]:
        starts = range(0, layer.out_features, width)
        rows = [slice(start + group.start * head_dim, start + group.stop * head_dim) for start in starts]

        def from_whole(x: Tensor) -> Tensor:
            if not whole:
                whole.append(layer(x))
            return torch.cat([whole[0][..., run] for run in rows], dim=-1)

        return with_rows(layer, rows) or from_whole

    return for_group


def _of_heads(x: Tensor, heads: int, group: slice) -> Tensor:
    head_dim = x.shape[-1] // heads
    return x[..., group.start * head_dim : group.stop * head_dim]


def _as_words(x: Tensor) -> Tensor:
    """PyTorch copies a strided tensor one element at a time, so wider elements take a fraction of the time."""
    return x.view(torch.int64)


def _unchanged(x: Tensor) -> Tensor:
    return x
