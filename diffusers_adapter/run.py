"""One sampling pass through a diffusers transformer: its steps, and the tokens of its attention calls."""

import math
from typing import Any

import torch
from torch import Tensor

from ..sampling.call import AttentionCall, CallSite, Forward
from ..sampling.causes import Cause
from ..sampling.settings import Settings
from ..sampling.tokens import Span, TokenLayout
from ..serving.run import PythonRun
from .layout import Tokens

NO_TOTAL = (
    "The number of steps is not known, so percents followed the timestep, and dense_steps could not count from the "
    "end. Put your loop in `with patch.request(scheduler)`."
)
UNSEEN = "No attention call reached Winnow. Restore the transformer's own attention processors."
OTHER_TOKENS = "No attention call had the tokens that the model's Family describes, so none could be sparse."


class DiffusersRun(PythonRun):
    """With a scheduler, the steps are those that it has left. Without one, each new timestep is a step."""

    def __init__(self, settings: Settings, layers: int, model_name: str, scheduler: Any, timestep: float) -> None:
        self._scheduler, self._timesteps = scheduler, getattr(scheduler, "timesteps", None)
        self._order, self._first_timestep, steps = getattr(scheduler, "order", 1), timestep, None
        if self._timesteps is not None:
            # A pipeline that starts from a picture or a video leaves out the first timesteps.
            begin = getattr(scheduler, "begin_index", None)
            self._first_index = self._nearest_index(timestep) if begin is None else int(begin)
            steps = getattr(scheduler, "num_inference_steps", None) or len(self._timesteps)
            steps = min(steps, math.ceil(len(self._timesteps) / self._order)) - self._first_index // self._order
        super().__init__(settings, steps, layers, model_name)
        needs_total = settings.start_percent > 0 or settings.end_percent < 1 or settings.dense_steps.counts_from_end
        if steps is None and needs_total:
            self.record.note(NO_TOTAL)
        self._timestep, self._sigma = timestep, math.inf
        self.current: tuple[Forward, Tokens, TokenLayout] | None = None  # still set after a forward that raised

    def is_continued_by(self, scheduler: Any, timestep: float, sigma: float) -> bool:
        """Each pass sets its scheduler's timesteps anew. Where the request names no scheduler, noise only falls."""
        if self.has_ended or self.current is not None or (scheduler is None and sigma > self._sigma):
            return False
        timesteps = getattr(scheduler or self._scheduler, "timesteps", None)
        return timesteps is self._timesteps and self._step_at(timestep) >= self.schedule.step

    def move_to(self, timestep: float, sigma: float) -> None:
        self.schedule.step, self._timestep, self._sigma = self._step_at(timestep), timestep, sigma

    def offer(self, call: AttentionCall, layer: int, other_backend: bool) -> Tensor | None:
        """Returns None to pass the call through. A processor may also attend to an adapter's tokens."""
        if self.current is None:
            return None
        forward, tokens, layout = self.current
        is_main = call.q_len == call.kv_len == tokens.length
        if call.mask is None and (start := tokens.cached_keys_at(call.q_len, call.kv_len)) is not None:
            # With the references' keys last, each query has the number of its own key, as a layout expects.
            stop, is_main = start + call.kv_len - call.q_len, True
            k, v = (torch.cat([x[:, :, :start], x[:, :, stop:], x[:, :, start:stop]], 2) for x in (call.k, call.v))
            call = AttentionCall(call.q, k, v, None, call.scale)
            layout = TokenLayout((Span(0, start, "text"), Span(call.q_len, call.kv_len, "reference")), tokens.grid)
        site = CallSite(forward, layer, layout if is_main else Cause.UNKNOWN_KIND, other_backend=other_backend)
        return self.attend(call, site, self.route(call, site))[0]

    def close(self) -> None:
        """A pipeline may have taken its last steps with a transformer that this patch is not on."""
        taken = self.schedule.step + 1
        if self._timesteps is not None and (index := getattr(self._scheduler, "step_index", None)):
            taken = max(taken, math.ceil((index - self._first_index) / self._order))
        stopped = self.current is not None or taken < (self.schedule.total or 0)
        self.current = self._scheduler = None
        self.end(stopped, OTHER_TOKENS if self.record.entries else UNSEEN)

    def _step_at(self, timestep: float) -> int:
        """A scheduler of order 2 has two timesteps for each step. It has no `step_index` before its first `step`."""
        if self._timesteps is None:
            return self.schedule.step + (timestep != self._timestep)
        if (index := getattr(self._scheduler, "step_index", None)) is None:
            index = self._first_index if timestep == self._first_timestep else self._nearest_index(timestep)
        return min(max(0, int(index) - self._first_index) // self._order, self.schedule.steps - 1)

    def _nearest_index(self, timestep: float) -> int:
        """Of two equal timesteps the second begins a step, and the first ends the step before."""
        distances = (torch.as_tensor(self._timesteps).double() - timestep).abs()
        return len(distances) - 1 - int(distances.flip(0).argmin())
