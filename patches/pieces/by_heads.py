"""Attention runs its own `forward` on a group of heads at a time, in a stand-in that has only those heads.

So the rotation, the masks, the gates and the attention call are all ComfyUI's. The output layer follows, by tokens.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .calls import Piece
from .groups import Group, Shape, groups_of
from .split import Arguments, Job, Split, as_rows, joined, joined_in_place, sliced
from .weights import linear_layers, stand_in, with_ready_weights, with_rows

Layer = Callable[[Tensor], Tensor]


class Normed(NamedTuple):
    """A layer that is followed by a norm over all heads. It runs first, by tokens."""

    layer: str
    norm: str
    argument: str = "x"

    def for_groups(self, module: nn.Module, job: Job, heads: int, groups: list[slice]) -> Layer:
        """Takes the layer's place. It hands each group its normalised output in turn, and keeps none of it."""
        layer, norm, x = getattr(module, self.layer), getattr(module, self.norm), job.arguments[self.argument]
        rows, head_dim = as_rows(x), layer.out_features // heads
        outs = [rows.new_empty(*rows.shape[:-1], (group.stop - group.start) * head_dim) for group in groups]
        for piece in job.slices(rows.shape[-2], 3 * layer.out_features):  # Two results, and any quantised input.
            result = norm(layer(rows[..., piece, :]))
            for out, group in zip(outs, groups, strict=True):
                _copy(out[..., piece, :], _of_heads(result, heads, group))
            del result
        return lambda x: outs.pop(0).view(*x.shape[:-1], -1)


@dataclass(frozen=True, eq=False, kw_only=True)
class ByHeads(Split):
    heads: str  # the attribute that holds their number
    output: str  # the output layer
    # The layers whose outputs go by heads, each with how many tensors it stacks: 3 for a fused q, k and v.
    projections: Mapping[str, int]
    normed: tuple[Normed, ...] = ()  # the queries' and the keys' layers, if they cannot go by heads
    head_axes: Mapping[str, int] = field(default_factory=dict)  # of each argument that has a value for each head
    protected_tokens: int = 0  # about how many of its tokens are text and audio, which need more workspace

    def groups(self, job: Job) -> tuple[Group, ...]:
        heads, width = getattr(job.module, self.heads), linear_layers(getattr(job.module, self.output))[0].in_features
        shape = Shape(heads, job.tokens, width // heads, bool(self.normed), self.protected_tokens)
        return groups_of(shape, job.room, job.fewest_pieces)

    def fits_whole(self, job: Job) -> bool:
        return len(self.groups(job)) == 1

    def sample(self, arguments: Arguments, tokens: int) -> Arguments:
        """A mask is made for the whole sequence. Each group is given it as it is."""
        return {name: value for name, value in super().sample(arguments, tokens).items() if name != "mask"}

    def run(self, job: Job) -> Tensor:
        attended = self._attend(job)
        output = with_ready_weights(nn.Sequential(getattr(job.module, self.output)), attended)
        rows, width = as_rows(attended), linear_layers(output)[0].out_features
        pieces = job.slices(rows.shape[-2], 2 * width)

        def project(piece: slice) -> Tensor:
            return output(rows[..., piece, :])

        if width < rows.shape[-1] and len(pieces) > 1:
            # There is no room for both, and each piece lands on rows that have been read.
            out = joined(project, pieces, rows.flatten()[: rows.shape[-2] * width].view(*rows.shape[:-1], width))
        else:
            out = joined_in_place(output, project, rows, pieces)
        return out.view(*attended.shape[:-1], width)

    def _attend(self, job: Job) -> Tensor:
        """The input of the output layer."""
        heads, groups, x = getattr(job.module, self.heads), self.groups(job), self.main_input(job.arguments)
        module, slices = with_ready_weights(job.module, x, skip=[self.output]), [group.heads for group in groups]
        projections = {
            name: _projection(layer, heads, stacked)
            for name, stacked in self.projections.items()
            if (layer := getattr(module, name)) is not None
        }
        ready = {one.layer: one.for_groups(module, job, heads, slices) for one in self.normed}
        ready |= dict.fromkeys([self.output, *(one.norm for one in self.normed)], _unchanged)

        def attend(group: Group) -> Tensor:
            part = stand_in(module, **{name: layer(group.heads) for name, layer in projections.items()}, **ready)
            setattr(part, self.heads, group.heads.stop - group.heads.start)
            options = job.options_for(Piece(heads=heads, workspace=group.workspace * x.shape[:-2].numel()))
            return part.forward(**sliced(job.arguments, self.head_axes, group.heads) | options)

        # The joined output is made as late as `groups_of` counts on: once q and k are gone, or after the first group.
        results = [attend(group) for group in (groups if self.normed else groups[:1])]
        out = results[0].new_empty(*results[0].shape[:-1], results[0].shape[-1] // slices[0].stop * heads)
        for group in groups:
            _copy(_of_heads(out, heads, group.heads), results.pop(0) if results else attend(group))
        return out


def _projection(layer: Any, heads: int, stacked: int) -> Callable[[slice], Layer]:
    """Multiplies by a group's rows of the weight. A layer whose weight cannot be split runs whole, once."""
    width, whole = layer.out_features // stacked, list[Tensor]()
    head_dim = width // heads

    def for_group(group: slice) -> Layer:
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
