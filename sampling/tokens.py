"""What a family is: from the inputs of a forward, it tells each attention call's tokens, and it counts the layers."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from ..kernels.spec.spans import Spans, merged

Kind = Literal["text", "audio", "reference", "padding"]
Grid = tuple[int, int, int]
CROSS_ATTENTION = "cross-attention"
TEXT_REFINER = "text refiner"


class Span(NamedTuple):
    start: int
    stop: int
    kind: Kind


class TokenLayout(NamedTuple):
    """The keys of a call of the model's main attention. Its queries are the same tokens, or the first of them."""

    spans: tuple[Span, ...] = ()  # ascending: all but the picture or video that is being made
    grid: Grid | None = None  # frames, rows and columns of the keys that no span covers, if known

    def spans_of(self, kinds: Collection[str]) -> Spans:
        """As `Sparsity` takes them."""
        return merged(span[:2] for span in self.spans if span.kind in kinds)


class ForwardInputs(NamedTuple):
    """One forward as the host's APPLY_MODEL wrappers see it, which is outside anything that torch.compile traces."""

    model: Any  # the diffusion model
    x: Tensor  # the latent; audio-video latents are flat, with their shapes in `conds["latent_shapes"]`
    context: Tensor | None  # the prompt
    conds: Mapping[str, Any]  # the model's other keywords
    options: Mapping[str, Any]


# From a call's numbers of queries and keys: its tokens, or what else the call is, such as CROSS_ATTENTION.
LayoutResolver = Callable[[int, int], TokenLayout | str]


class Stack(NamedTuple):
    """A model's layers. Each makes one call of the main attention, in turn."""

    depth: int
    repeating: Collection[int] = ()  # the layers that make further such calls, each as many as the others
    indexed: bool = True  # whether the host's `block_index`, where it gives one, counts these layers


class Family(NamedTuple):
    name: str | None  # None for one that Winnow does not know
    read: Callable[[ForwardInputs], LayoutResolver]
    stack: Callable[[nn.Module], Stack] | None = None  # None where only a forward shows the layers
