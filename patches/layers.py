"""Which layer an attention call belongs to, and how many layers there are."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn


class Layer(NamedTuple):
    number: int  # from 0
    depth: int | None  # layers in the model; None until a forward has shown it


class Layers:
    """Numbers the layers of one model, through one run."""

    def __init__(self, model: nn.Module) -> None:
        # Flux and its relatives number their double and their single blocks apart. Users see one stack.
        self._double = len(getattr(model, "double_blocks", ()))
        self._single = len(getattr(model, "single_blocks", ()))
        self._depths: dict[int, int] = {}

    def locate(self, options: Mapping[str, Any], counted: dict[int, int], q_len: int, is_self: bool) -> Layer:
        """The host's block index where it gives one, else a count of this forward's self-attention calls.

        `counted` holds the forward's counts, one for each sequence length, so that the calls of a text refiner or
        of an audio stream do not shift the video's numbers.
        """
        if "block_index" in options and "total_blocks" in options:  # a UNet's index has no total, and restarts
            offset = self._double if options.get("block_type") == "single" else 0
            return Layer(offset + options["block_index"], self._double + self._single or options["total_blocks"])
        count = counted[q_len] = counted.get(q_len, 0) + is_self
        return Layer(max(count - 1, 0), self._depths.get(q_len))

    def learn_depths(self, counted: Mapping[int, int]) -> None:
        """Take the counts of a finished forward. A cache may have skipped blocks, so the highest count stands."""
        for q_len, count in counted.items():
            self._depths[q_len] = max(count, self._depths.get(q_len, 0))
