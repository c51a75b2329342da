"""What every way of splitting a module has in common: its arguments, its pieces, and joining their results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...kernels.spec.operands import cdiv
from .calls import PIECE_KEY, Piece
from .weights import PlainLinear, linear_layers

OPTIONS = "transformer_options"

Arguments = dict[str, Any]


@dataclass
class Job:
    """One call of a module's method."""

    module: Any
    own: Callable[..., Any]  # the method as ComfyUI has it, which takes the arguments by name
    arguments: Arguments
    tokens: int  # the same for all conditions, though their prompts differ in length
    room: int  # the values that a piece may hold
    fewest_pieces: int = 1
    pieces: list[Piece] = field(default_factory=list)  # those that have been given to attention so far

    def slices(self, tokens: int, width: int) -> list[slice]:
        """Pieces of these tokens that each fill the room, if each token needs `width` values."""
        size = max(1, min(cdiv(tokens, self.fewest_pieces), self.room // width))
        return [slice(start, min(tokens, start + size)) for start in range(0, tokens, size)]

    def options_for(self, piece: Piece) -> Arguments:
        """The argument that marks a piece's attention calls, if the module takes options."""
        if OPTIONS not in self.arguments:
            return {}
        self.pieces.append(piece)
        return {OPTIONS: self.arguments[OPTIONS] | {PIECE_KEY: piece}}


@dataclass(frozen=True, eq=False)
class Split:
    """A way to compute what one method computes, in less memory."""

    name: str  # of the module, for the user
    token_axes: Mapping[str, int]  # of each argument that has a value for each token; the first gives their number
    shared: tuple[str, ...] | None = ()  # the other arguments that may hold tensors; None allows any
    needs_whole: tuple[str, ...] = ()  # the kinds of ComfyUI patch that the module hands whole tensors to

    def main_input(self, arguments: Arguments) -> Tensor:
        return arguments[next(iter(self.token_axes))]

    def tokens(self, arguments: Arguments) -> int:
        return self.main_input(arguments).shape[next(iter(self.token_axes.values()))]

    def fits_whole(self, job: Job) -> bool:
        """Whether the module's own method needs no more than the room."""
        return False

    def sample(self, arguments: Arguments, tokens: int) -> Arguments:
        """The arguments for a check, with about this many tokens from all over the sequence.

        They are copies, in case a newer ComfyUI's method writes to its input.
        """
        few = sliced(arguments, self.token_axes, slice(None, None, max(1, self.tokens(arguments) // tokens)))
        return few | {name: tree_map_only(Tensor, torch.clone, few[name]) for name in few.keys() & self.token_axes}

    def run(self, job: Job) -> Any:
        """It never writes to its arguments, so the module can still run whole if it fails."""
        raise NotImplementedError


def sliced(arguments: Arguments, axes: Mapping[str, int], part: slice) -> Arguments:
    """Slices the tensors in the arguments that `axes` names. The others stay as they are."""

    def take(value: Any, axis: int) -> Any:
        return tree_map_only(Tensor, lambda x: x[(*[slice(None)] * (axis % x.ndim), part)], value)

    return {name: take(value, axes[name]) if name in axes else value for name, value in arguments.items()}


def joined(compute: Callable[[slice], Tensor], pieces: list[slice], out: Tensor | None = None) -> Tensor:
    """The results for each piece of the tokens, joined along the last axis but one."""
    for piece in pieces:
        result = compute(piece)
        if out is None:
            out = result.new_empty(*result.shape[:-2], pieces[-1].stop, result.shape[-1])
        out[..., piece, :].copy_(result)  # PyTorch skips this if the result is already there.
        del result
    assert out is not None
    return out


def joined_in_place(module: nn.Module, compute: Callable[[slice], Tensor], x: Tensor, pieces: list[slice]) -> Tensor:
    """Like `joined`, for a stand-in that ends in a linear layer. That layer writes into the result, if it can."""
    last = linear_layers(module)[-1]
    out = x.new_empty(*x.shape[:-1], last.out_features)

    def compute_in_place(piece: slice) -> Tensor:
        if isinstance(last.forward, PlainLinear):
            last.forward.next_out = out[..., piece, :]
        return compute(piece)

    return joined(compute_in_place, pieces, out)


def as_rows(x: Tensor) -> Tensor:
    """With the batch folded into the tokens, so that each piece is contiguous. The number of axes is kept."""
    return x.reshape(*[1] * (x.ndim - 2), -1, x.shape[-1])


def once(layer: Callable[..., Any]) -> Callable[..., Any]:
    """For a layer that every piece calls with the same input, such as the projection of the prompt."""
    results: list[Any] = []

    def first_result(*args: Any) -> Any:
        if not results:
            results.append(layer(*args))
        return results[0]

    return first_result
