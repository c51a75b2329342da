"""One sampling pass under Winnow: it follows the model's forwards and serves their attention calls."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .dispatch import Dispatcher
from .host_call import HostCall
from .layers import Layers
from .record import Entry, Path, RunRecord
from .routing import route, why_dense
from .schedule import Schedule
from .settings import Settings

Backend = Callable[..., Tensor]  # one of the host's attention functions
Override = Callable[..., Tensor]  # takes a backend, then the backend's arguments

FORWARD_KEY = "winnow_forward"
DEFAULT_BACKENDS = frozenset({"attention_pytorch", "attention_xformers"})  # what ComfyUI picks on a GPU, unasked


@dataclass
class Forward:
    """One evaluation of the model. It travels in that evaluation's options, as several GPUs may evaluate at once."""

    step: int
    why_dense: str | None
    text_len: int | None
    counted: dict[int, int] = field(default_factory=dict)


class Run:
    def __init__(self, settings: Settings, schedule: Schedule, layers: Layers, previous: Override | None) -> None:
        self.record = RunRecord()
        self._settings, self._schedule, self._layers, self._previous = settings, schedule, layers, previous
        self._dispatcher = Dispatcher(self.record)
        self._depth = 0

    def apply_model(
        self,
        executor: Callable[..., Tensor],
        x: Tensor,
        t: Tensor,
        c_concat: Tensor | None = None,
        c_crossattn: Tensor | None = None,
        control: Any = None,
        transformer_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """The host's APPLY_MODEL wrapper. Reading sigma waits for the GPU, so it is done here, once a forward."""
        options = transformer_options or {}
        sigma = float(options.get("sigmas", t).max())
        text_len = c_crossattn.shape[-2] if isinstance(c_crossattn, Tensor) and c_crossattn.ndim > 1 else None
        forward = Forward(self._schedule.step_at(sigma), self._schedule.why_dense(sigma), text_len)
        out = executor(x, t, c_concat, c_crossattn, control, options | {FORWARD_KEY: forward}, **kwargs)
        self._layers.learn_depths(forward.counted)
        return out

    def attention(self, backend: Backend, *args: Any, **kwargs: Any) -> Tensor:
        """The host's attention override."""
        out = self._serve(backend, args, kwargs)
        return hand_on(self._previous, backend, args, kwargs) if out is None else out

    def finish(self) -> RunRecord:
        steps = self._schedule.steps
        if self._settings.dense_steps.misses(steps):
            self.record.note(f"dense_steps names none of this sampler's steps, which are 0 to {steps - 1}.")
        if self._depth and self._settings.dense_layers.misses(self._depth):
            self.record.note(f"dense_layers names none of this model's layers, which are 0 to {self._depth - 1}.")
        self.record.close()
        return self.record

    def _serve(self, backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        options = kwargs.get("transformer_options") or {}
        forward: Forward | None = options.get(FORWARD_KEY)
        if forward is None:
            return self._decline(None, "outside the model", "only the sampled model is patched")
        try:
            call = HostCall(*args, **kwargs)
        except (AttributeError, IndexError, TypeError):
            return self._decline(forward.step, "of an unknown kind", "Winnow cannot read these arguments")

        # Equal lengths alone do not make it self-attention: a small picture can have as many tokens as the prompt.
        is_self = call.q_len == call.kv_len != forward.text_len
        layer = self._layers.locate(options, forward.counted, call.q_len, is_self)
        self._depth = max(self._depth, layer.number + 1)
        dense = why_dense(self._settings, call, is_self, layer, forward.why_dense)
        other_backend = self._previous is not None or getattr(backend, "__name__", None) not in DEFAULT_BACKENDS
        chosen = route(self._settings, call, sparse=dense is None, on_cpu=call.q.is_cpu, other_backend=other_backend)
        entry = Entry(forward.step, layer.number, Path.HANDED_ON, dense, chosen.reason)
        self.record.entries.append(entry)
        if chosen.precision is None:
            return None
        sparsity = self._settings.sparsity if chosen.path is Path.SPARSE else None
        return self._dispatcher.attend(call, chosen.precision, sparsity, entry)

    def _decline(self, step: int | None, kind: str, reason: str) -> Tensor | None:
        self.record.entries.append(Entry(step, None, Path.HANDED_ON, kind, reason))
        return None


def hand_on(previous: Override | None, backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Run the call exactly as it would have run without Winnow."""
    return backend(*args, **kwargs) if previous is None else previous(backend, *args, **kwargs)
