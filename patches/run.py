"""One sampling pass under Winnow: it follows the model's forwards and serves their attention calls."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .dispatch import Dispatcher
from .harmless import harmless
from .host_call import HostCall
from .layers import Layers
from .plans import PlanStore
from .record import Entry, Path, RunRecord
from .routing import Route, route, why_dense
from .schedule import Schedule
from .settings import Settings
from .timing import TIMED_TOKENS, Timing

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
    identity: Hashable | None  # shared with the forwards of other steps whose plans it may use
    counted: dict[int, int] = field(default_factory=dict)
    visits: dict[Hashable, int] = field(default_factory=dict)

    def next_place(self, entry: Entry) -> Hashable | None:
        """Where a sparse call stands: by layer, since a cache may skip some, then in turn, since VACE's share one."""
        if self.identity is None:
            return None
        spot = entry.layer, entry.tokens
        self.visits[spot] = self.visits.get(spot, 0) + 1
        return self.identity, spot, self.visits[spot]


class Run:
    def __init__(self, settings: Settings, schedule: Schedule, layers: Layers, previous: Override | None) -> None:
        self.record, self.plans = RunRecord(schedule.steps), PlanStore()
        self._settings, self._schedule, self._layers, self._previous = settings, schedule, layers, previous
        self._dispatcher = Dispatcher(self.record, self.plans)
        self._timing = Timing(self.record, has_override=previous is not None)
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
        step, dense = self._schedule.step_at(sigma), self._schedule.why_dense(sigma)
        forward = Forward(step, dense, text_len, None if dense else self.plans.identify(options, sigma, step))
        out = executor(x, t, c_concat, c_crossattn, control, options | {FORWARD_KEY: forward}, **kwargs)
        self._layers.learn_depths(forward.counted)
        return out

    def attention(self, backend: Backend, *args: Any, **kwargs: Any) -> Tensor:
        """The host's attention override."""
        options = kwargs.get("transformer_options") or {}
        forward: Forward | None = options.get(FORWARD_KEY)
        call = self._read(forward, args, kwargs)
        if forward is None or call is None:
            return hand_on(self._previous, backend, args, kwargs)

        entry, chosen = self._route(backend, call, forward, options)
        if chosen.precision is not None:
            sparsity = self._settings.sparsity if chosen.path is Path.SPARSE else None
            place = None if sparsity is None else forward.next_place(entry)
            watch = self._timing.start(call)
            out = self._dispatcher.attend(call, chosen.precision, sparsity, entry, place)
            if out is not None:
                self._timing.stop(watch, call, entry, backend)
                return out
        watch = self._timing.start(call) if min(call.q_len, call.kv_len) >= TIMED_TOKENS else None
        out = hand_on(self._previous, backend, args, kwargs)
        self._timing.stop(watch, call, entry, backend)
        return out

    def finish(self) -> RunRecord:
        self.plans.clear()
        steps = self._schedule.steps
        if self._settings.dense_steps.misses(steps):
            self.record.note(f"dense_steps names none of this sampler's steps, which are 0 to {steps - 1}.")
        if self._depth and self._settings.dense_layers.misses(self._depth):
            self.record.note(f"dense_layers names none of this model's layers, which are 0 to {self._depth - 1}.")
        with harmless("read the audits"):
            self.record.close()
        with harmless("read the times"):
            self._timing.close()
        return self.record

    def _read(self, forward: Forward | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> HostCall | None:
        """None for a call that is not Winnow's to route, which goes on record with the reason."""
        if forward is None:
            entry = Entry(None, None, Path.HANDED_ON, "outside the model", "only the sampled model is patched")
        else:
            try:
                return HostCall(*args, **kwargs)
            except (AttributeError, IndexError, TypeError):
                reason = "Winnow cannot read these arguments"
                entry = Entry(forward.step, None, Path.HANDED_ON, "of an unknown kind", reason)
        self.record.entries.append(entry)
        return None

    def _route(
        self, backend: Backend, call: HostCall, forward: Forward, options: dict[str, Any]
    ) -> tuple[Entry, Route]:
        # Equal lengths alone do not make it self-attention: a small picture can have as many tokens as the prompt.
        is_self = call.q_len == call.kv_len != forward.text_len
        layer = self._layers.locate(options, forward.counted, call.q_len, is_self)
        self._depth = max(self._depth, layer.number + 1)
        dense = why_dense(self._settings, call, is_self, layer, forward.why_dense)
        other_backend = self._previous is not None or getattr(backend, "__name__", None) not in DEFAULT_BACKENDS
        chosen = route(self._settings, call, sparse=dense is None, on_cpu=call.q.is_cpu, other_backend=other_backend)
        entry = Entry(forward.step, layer.number, Path.HANDED_ON, dense, chosen.reason, call.q_len)
        self.record.entries.append(entry)
        return entry, chosen


def hand_on(previous: Override | None, backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Run the call exactly as it would have run without Winnow."""
    return backend(*args, **kwargs) if previous is None else previous(backend, *args, **kwargs)
