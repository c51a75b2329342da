"""Attention runs its own `forward` on a group of heads at a time, in a stand-in that has only those heads.

So the rotation, the masks, the gates and the attention call are all ComfyUI's. The output layer follows, by tokens.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...kernels.spec.operands import cdiv
from .calls import Piece
from .split import Arguments, Job, Split, as_rows, even_slices, joined, joined_in_place, pieces_of, sliced
from .weights import is_linear, stand_in, with_ready_weights, with_rows

Group = Callable[[slice], Callable[[Tensor], Tensor]]  # from a group of heads to the layer that serves it


class Normed(NamedTuple):
    """A layer that is followed by a norm over all heads. It runs first, by tokens."""

    layer: str
    norm: str
    argument: str = "x"

    def for_groups(self, module: nn.Module, job: Job, heads: int, groups: list[slice]) -> list[Tensor]:
        """The normalised output, as a tensor for each group of heads."""
        layer, norm, x = getattr(module, self.layer), getattr(module, self.norm), job.arguments[self.argument]
        rows, head_dim = as_rows(x), layer.out_features // heads
        outs = [rows.new_empty(*rows.shape[:-1], (group.stop - group.start) * head_dim) for group in groups]
        for piece in pieces_of(rows.shape[-2], job.piece_tokens):
            result = norm(layer(rows[..., piece, :]))
            for out, group in zip(outs, groups, strict=True):
                _copy(out[..., piece, :], _of_heads(result, heads, group))
            del result
        return [out.view(*x.shape[:-1], -1) for out in outs]


@dataclass(frozen=True, eq=False, kw_only=True)
class ByHeads(Split):
    heads: str  # the attribute that holds their number
    output: str  # the output layer
    # The layers whose outputs go by heads, each with how many tensors it stacks: 3 for a fused q, k and v.
    projections: Mapping[str, int]
    normed: tuple[Normed, ...] = ()  # the queries' and the keys' layers, if they cannot go by heads
    head_axes: Mapping[str, int] = field(default_factory=dict)  # of each argument that has a value for each head
    group_tokens: int  # the most in a group, over all its heads

    def groups(self, module: nn.Module, tokens: int) -> int | None:
        count = cdiv(getattr(module, self.heads), max(1, self.group_tokens // tokens))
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
        groups = even_slices(heads, job.groups)
        module = with_ready_weights(job.module, self.main_input(job.arguments), skip=[self.output])
        layers: dict[str, Group] = {
            name: _projection(layer, heads, stacked)
            for name, stacked in self.projections.items()
            if (layer := getattr(module, name)) is not None
        }
        out = None
        if self.normed:
            q, k = self.normed
            # A group's output takes the place of its queries, once attention has returned and needs them no more.
            (out,) = queries = q.for_groups(module, job, heads, [slice(0, heads)])
            keys = k.for_groups(module, job, heads, groups)  # Each group's are freed once they have been rotated.
            layers[q.layer] = lambda group: lambda x: _of_heads(queries[0], heads, group)
            layers[k.layer] = lambda group: lambda x: keys.pop(0)
        done = dict.fromkeys([self.output, *(one.norm for one in self.normed)], _unchanged)
        for group in groups:
            count = group.stop - group.start
            part = stand_in(module, **{name: layer(group) for name, layer in layers.items()}, **done)
            setattr(part, self.heads, count)
            result = part.forward(**sliced(job.arguments, self.head_axes, group) | job.options_for(Piece(heads=heads)))
            if out is None:
                out = result.new_empty(*result.shape[:-1], result.shape[-1] // count * heads)
            _copy(_of_heads(out, heads, group), result)
            del part, result
        assert out is not None
        return out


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


def _copy(target: Tensor, source: Tensor) -> None:
    """PyTorch copies a strided tensor one element at a time, so wider elements take a fraction of the time."""
    target.view(torch.int64).copy_(source.view(torch.int64))


def _unchanged(x: Tensor) -> Tensor:
    return x
