"""The node's behaviour for a pipeline that has its own sampling loop and attention function."""

from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..kernels.spec.spans import checked_spans
from .call import AttentionCall, CallSite, Forward
from .record import RunRecord
from .run import Run
from .schedule import Schedule
from .settings import NodeInputs, Settings
from .tokens import Grid, Span, TokenLayout


class SamplingRun:
    """A context manager for one pass of `steps` steps through a model of `layers` blocks.

    `inputs` are those of the Winnow Attention node. Percents count this pass's steps.
    """

    def __init__(self, steps: int, layers: int, **inputs: Any) -> None:
        if steps < 1 or layers < 1:
            raise ValueError(f"steps is {steps} and layers is {layers}. Give at least 1 of each.")
        settings = Settings.from_inputs(NodeInputs(**inputs))
        self._sigmas = [1 - step / steps for step in range(steps + 1)]
        self._run = Run(settings, Schedule(settings, self._sigmas, lambda percent: 1 - percent), layers)
        self._forward: Forward | None = None

    @property
    def record(self) -> RunRecord:
        """Densities and errors are filled in when the context ends."""
        return self._run.record

    def __enter__(self) -> "SamplingRun":
        return self

    def __exit__(self, error_type: object, *error: object) -> None:
        self.record.stopped = error_type is not None
        self._run.finish()

    def begin_forward(self, step: int, latent: Tensor, window: Hashable = None) -> None:
        """Call before each evaluation of the model, with its input. Conditions of one latent share token orders."""
        if not 0 <= step < len(self._sigmas) - 1:
            raise ValueError(f"step is {step}. Give the step's index, from 0 to {len(self._sigmas) - 2}.")
        self._forward = self._run.begin_forward(self._sigmas[step], latent, window)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        layer: int,
        protected: Iterable[tuple[int, int]] = (),
        grid: Grid | None = None,
        mask: Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """The main self-attention of block `layer`, on (batch, heads, tokens, head_dim) tensors."""
        if self._forward is None:
            raise RuntimeError("Call begin_forward(step, latent) before the model's first attention call.")
        spans = tuple(Span(start, stop, "text") for start, stop in checked_spans(tuple(protected)))
        tokens = TokenLayout(spans, None if grid is None else (grid[0], grid[1], grid[2]))
        call, site = AttentionCall(q, k, v, mask, scale), CallSite(self._forward, layer, tokens)
        out, _ = self._run.attend(call, site, self._run.route(call, site))
        if out is None:
            return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
        return out
