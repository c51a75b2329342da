"""Which layer an attention call belongs to, and how many layers there are."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from ...sampling.tokens import Stack
from . import family_of

ANY_LENGTH = 0  # the one key of `counted` for a model whose stack is known


class Layer(NamedTuple):
    number: int  # from 0
    depth: int | None  # layers in the model; None until a forward has shown it


class Layers:
    """Numbers the layers of one model, through one run."""

    def __init__(self, model: nn.Module) -> None:
        # Flux and its relatives number their double and their single blocks apart. Users see one stack.
        self._double = len(getattr(model, "double_blocks", ()))
        self._single = len(getattr(model, "single_blocks", ()))
        self._stack = Stack(0)
        with suppress(AttributeError):  # a host that has renamed a model's parts: count as for an unknown one
            if stack := family_of(model).stack:
                self._stack = stack(model)
        self._in_turn = self._layers_in_turn(repeats=1)
        self._depths: dict[int, int] = {}

    def locate(self, options: Mapping[str, Any], counted: dict[int, int], q_len: int, is_self: bool) -> Layer:
        """The host's block index where it gives one, else a count of this forward's calls of the main attention.

        `counted` holds the forward's counts. Any other call belongs to the layer of the main call before it.
        """
        depth = self._stack.depth
        # Of an unknown model, an index without a total may be one that restarts.
        if "block_index" in options and (self._stack.indexed if depth else "total_blocks" in options):
            offset = self._double if options.get("block_type") == "single" else 0
            depth = depth or self._double + self._single or options["total_blocks"]
            return Layer(offset + options["block_index"], depth)
        if depth:
            count = counted[ANY_LENGTH] = counted.get(ANY_LENGTH, 0) + is_self
            # A wrapper may run the model more than once in a forward.
            return self._in_turn[(count - 1) % len(self._in_turn) if count else 0]
        # One count for each length, so that an unknown model's refiner or audio does not shift the video's numbers.
        count = counted[q_len] = counted.get(q_len, 0) + is_self
        return Layer(max(count - 1, 0), self._depths.get(q_len))

    def learn_depths(self, counted: Mapping[int, int]) -> None:
        """Take the counts of a finished forward. A cache may have skipped blocks, so the highest count stands."""
        for q_len, count in counted.items():
            self._depths[q_len] = max(count, self._depths.get(q_len, 0))
        depth, repeating, _ = self._stack
        calls = self._depths.get(ANY_LENGTH, 0)
        if repeating and calls % len(self._in_turn):
            repeats, unexplained = divmod(calls - depth, len(repeating))
            if repeats > 0 and not unexplained:
                self._in_turn = self._layers_in_turn(repeats)

    def _layers_in_turn(self, repeats: int) -> list[Layer]:
        """The layer of each main call of a forward."""
        depth, repeating, _ = self._stack
        return [Layer(number, depth) for number in range(depth) for _ in range(1 + repeats * (number in repeating))]
