"""The node's behaviour for a pipeline that has its own sampling loop and attention function."""

import math
import operator
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..kernels.library.autocast import autocast_inputs
from ..kernels.library.fallback import warn_once
from ..kernels.library.ops import empty_out
from ..kernels.spec.call import wants_gradients
from ..kernels.spec.layout import token_major
from ..kernels.spec.spans import total
from ..kernels.spec.sparsity import SparsityConfig
from ..sampling.call import AttentionCall, CallSite, Forward
from ..sampling.record import RunRecord
from ..sampling.routing import NOTHING_PROTECTED
from ..sampling.tokens import Grid, Span, TokenLayout
from .inputs import settings_from
from .run import GRADIENTS, PythonRun
from .tracing import marker_for, owner_of, stateful_op

NO_CALLS = "No attention call reached this SamplingRun. Have the model call its attention method."
WRONG_GRID = "Winnow ignores grid, since it has neither all the tokens nor those that are not protected."
PROTECT_IS_OFF = "Winnow ignores protected, since protect is 'off'."


class SamplingRun:
    """A context manager for one pass of `steps` steps through a model of `layers` blocks. Make one for each request.

    `inputs` are those of the Winnow Attention node. Percents count this pass's steps.
    """

    def __init__(self, steps: int, layers: int, **inputs: Any) -> None:
        if operator.index(steps) < 1 or operator.index(layers) < 1:
            raise ValueError(f"steps is {steps} and layers is {layers}. Give at least 1 of each.")
        self._run = PythonRun(settings_from(inputs), int(steps), int(layers), "SamplingRun")
        self._forward: Forward | None = None
        self._marker = marker_for(self)

    @property
    def record(self) -> RunRecord:
        """Densities and errors are filled in when the context ends, or by `report`."""
        return self._run.record

    def report(self) -> str:
        """What Winnow has done so far, and the error that it measured. It waits for the GPU."""
        return self._run.report()

    def __enter__(self) -> "SamplingRun":
        return self

    def __exit__(self, error_type: object, *error: object) -> None:
        """Frees the plans, and warns of what kept Winnow from working."""
        self._forward = None
        self._run.end(stopped=error_type is not None, if_unused=NO_CALLS)

    def begin_forward(self, step: int, latent: Tensor, window: Hashable = None) -> None:
        """Call before each evaluation of the model, with its input. Conditions of one latent share token orders.

        `window` names the frames, if they are part of a longer clip.
        """
        if torch.compiler.is_dynamo_compiling():
            parts = () if window is None else window if isinstance(window, tuple) else (window,)
            _begin_forward(self._marker, step, latent.detach(), [x if isinstance(x, int) else hash(x) for x in parts])
            return
        if self._run.has_ended:
            raise RuntimeError("This SamplingRun has ended. Make a new one for each pass.")
        self._run.schedule.step = _checked_index(step, "step", self._run.schedule.steps)
        # The noise level is not known here. At a sigma of 0, only latents that are equal are taken for the same one.
        self._forward = self._run.begin_forward(0.0, latent, window)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        layer: int | Tensor,
        protected: Iterable[tuple[int, int]] = (),
        grid: Grid | None = None,
        mask: Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """The main self-attention of block `layer`, on (batch, heads, tokens, head_dim) tensors."""
        q, k, v, mask = autocast_inputs(q, k, v, mask)
        if not torch.compiler.is_dynamo_compiling():
            out = self._attend(AttentionCall(q, k, v, mask, scale), layer, tuple(protected), grid)
        elif wants_gradients(q, k, v, mask):  # the op has no backward
            warn_once(GRADIENTS)
            out = None
        else:
            number, tensor = (0, layer) if isinstance(layer, Tensor) else (layer, None)
            bounds = [bound for span in protected for bound in span]
            out = _attention(self._marker, q, k, v, mask, scale, number, tensor, bounds, list(grid or ()))
        if out is None:
            return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
        return out

    def _attend(self, call: AttentionCall, layer: int | Tensor, protected: Any, grid: Grid | None) -> Tensor | None:
        if self._forward is None:
            raise RuntimeError("Call begin_forward(step, latent) before attention, and both before the run ends.")
        run, checked = self._run, SparsityConfig(protected=protected, grid=None if grid is None else (*grid,))
        if checked.grid and math.prod(checked.grid) not in (call.kv_len, call.kv_len - total(checked.protected)):
            run.record.note(WRONG_GRID)
        if checked.protected and not run.settings.protect:
            run.record.note(PROTECT_IS_OFF)
        tokens = TokenLayout(tuple(Span(start, stop, "text") for start, stop in checked.protected), checked.grid)
        site = CallSite(self._forward, _checked_index(layer, "layer", run.layers), tokens)
        decision = run.route(call, site)
        notes = tuple(note for note in decision.notes if note != NOTHING_PROTECTED)  # the caller chose to name no span
        return run.attend(call, site, decision._replace(notes=notes))[0]


def _checked_index(index: int | Tensor, name: str, count: int) -> int:
    if not (hasattr(index, "__index__") and 0 <= index < count):
        raise ValueError(f"{name} is {index!r}. Give the {name}'s index, from 0 to {count - 1}.")
    return operator.index(index)


@stateful_op("run_begin_forward")
def _begin_forward(marker: Tensor, step: int, latent: Tensor, window: list[int]) -> None:
    owner_of(marker).begin_forward(step, latent, tuple(window) or None)


@stateful_op("run_attention")
def _attention(
    marker: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None,
    layer: int, layer_tensor: Tensor | None, bounds: list[int], grid: list[int],
) -> Tensor:  # fmt: skip
    place = {"layer": layer if layer_tensor is None else layer_tensor, "grid": grid or None}
    protected = zip(bounds[::2], bounds[1::2], strict=True)
    return token_major(owner_of(marker).attention(q, k, v, **place, protected=protected, mask=mask, scale=scale))


_attention.register_fake(lambda marker, q, k, v, *options: empty_out(q, v))
