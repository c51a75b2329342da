"""What a family knows of one attention call's tokens."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

Kind = Literal["text", "audio", "reference", "padding"]
CROSS_ATTENTION = "cross-attention"


class Span(NamedTuple):
    start: int
    stop: int
    kind: Kind


class Tokens(NamedTuple):
    """The keys of a call of the model's main attention. Its queries are the same tokens, or the first of them."""

    spans: tuple[Span, ...] = ()  # ascending: all but the picture or video that is being made
    grid: tuple[int, int, int] | None = None  # frames, rows and columns of the keys that no span covers, if known


class Evaluation(NamedTuple):
    """One forward as the host's APPLY_MODEL wrappers see it, which is outside anything that torch.compile traces."""

    model: nn.Module  # the diffusion model
    x: Tensor  # the latent; audio-video latents are flat, with their shapes in `conds["latent_shapes"]`
    context: Tensor | None  # the prompt
    conds: Mapping[str, Any]  # the model's other keywords
    options: Mapping[str, Any]


# From a call's numbers of queries and keys: its tokens, or what else the call is, such as CROSS_ATTENTION.
Reader = Callable[[int, int], Tokens | str]


class Family(NamedTuple):
    name: str | None  # None for one that Winnow does not know
    read: Callable[[Evaluation], Reader]
