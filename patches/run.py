"""One sampling pass under Winnow: it follows the model's forwards and serves their attention calls."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..sampling.errors import log_and_ignore
from ..sampling.plan_cache import PlanCache
from ..sampling.record import CallRecord, Route, RunRecord
from ..sampling.schedule import Schedule
from ..sampling.settings import Settings
from ..sampling.tokens import ForwardInputs, TokenLayout
from .block_patches import IN_PATCH_KEY, marking_patches
from .call import AttentionFn, ComfyCall, Override, hand_on
from .capture.recorder import Recorder
from .compile import serving
from .dispatch import Dispatcher
from .families import class_of, family_of
from .families.layers import Layer, Layers
from .forward import FORWARD_KEY, Forward, reader_for
from .gains import architecture
from .protection import sparsity_for
from .routing import route, why_dense
from .timing import TIMED_TOKENS, Timing

DEFAULT_BACKENDS = frozenset({"attention_pytorch", "attention_xformers"})  # what ComfyUI picks on a GPU, unasked


class Run:
    def __init__(self, settings: Settings, schedule: Schedule, model: nn.Module, previous: Override | None) -> None:
        self._settings, self._schedule, self._model, self._previous = settings, schedule, model, previous
        self._family, self._layers = family_of(model), Layers(model)
        self.record = RunRecord(schedule.steps, family=self._family.name, for_speed=settings.for_speed)
        self.plans = PlanCache()
        self._dispatcher = Dispatcher(self.record, self.plans)
        self._timing = Timing(self.record, has_override=previous is not None)
        labels = schedule.steps, self._family.name, class_of(model).__name__
        self._capturings = [Recorder(request, *labels) for request in settings.captures]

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
        step, cause = self._schedule.step_at(sigma), self._schedule.why_dense(sigma)
        context = c_crossattn if isinstance(c_crossattn, Tensor) else None
        reader = reader_for(self._family, ForwardInputs(self._model, x, context, kwargs, options))
        forward = Forward(step, cause, None if cause else self.plans.identify(options, sigma, step), reader)
        marks = marking_patches(options) if self._settings.sparsity or self._capturings else {}
        options = options | {FORWARD_KEY: forward} | marks
        with serving(self.attention, options):
            out = executor(x, t, c_concat, c_crossattn, control, options, **kwargs)
        self._layers.learn_depths(forward.counted)
        return out

    def attention(self, backend: AttentionFn, *args: Any, **kwargs: Any) -> Tensor:
        """The host's attention override. Up to handing a call on, it must cost only microseconds."""
        options = kwargs.get("transformer_options") or {}
        forward: Forward | None = options.get(FORWARD_KEY)
        call = self._read(forward, args, kwargs)
        if forward is None or call is None:
            return hand_on(self._previous, backend, args, kwargs)

        entry, layer = self._enter(call, forward, options)
        if entry.emphasised:
            args, kwargs = call.biased(self._settings.emphasis.key_bias(entry.emphasised, call.kv_len, call.q.device))
            call = ComfyCall(*args, **kwargs)
        if entry.known is not None:
            for capturing in self._capturings:
                capturing.see(call, entry.known, forward.step, layer, options)
        other_backend = self._previous is not None or getattr(backend, "__name__", None) not in DEFAULT_BACKENDS
        path, precision, entry.reason = route(self._settings, call, entry, architecture(call.q.device), other_backend)
        if precision is not None:
            out = self._on_kernels(backend, call, precision, forward if path is Route.SPARSE else None, entry)
            if out is not None:
                return out
        if min(call.q_len, call.kv_len) < TIMED_TOKENS or self._timing.count_untimed(call, entry):
            return hand_on(self._previous, backend, args, kwargs)
        watch = self._timing.start(call)
        out = hand_on(self._previous, backend, args, kwargs)
        self._timing.stop(watch, call, entry, backend)
        return out

    def finish(self) -> RunRecord:
        self.plans.clear()
        record = self.record
        _note_idle_inputs(record, self._settings)
        if self._previous is not None and any(entry.path is not Route.HANDED_ON for entry in record.entries):
            record.override = getattr(self._previous, "__qualname__", type(self._previous).__qualname__)
        with log_and_ignore("read the audits"):
            record.close()
        with log_and_ignore("read the times"):
            self._timing.close()
        for capturing in self._capturings:
            with log_and_ignore("report a capture"):
                capturing.finish(record.stopped)
        return record

    def _read(self, forward: Forward | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ComfyCall | None:
        """None for a call that is not Winnow's to route, which goes on record with the reason."""
        if forward is None:
            entry = CallRecord(None, None, Route.HANDED_ON, "outside the model", "only the sampled model is patched")
        else:
            try:
                return ComfyCall(*args, **kwargs)
            except (AttributeError, IndexError, TypeError, ZeroDivisionError):
                reason = "Winnow cannot read these arguments"
                entry = CallRecord(forward.step, None, Route.HANDED_ON, "of an unknown kind", reason)
        self.record.entries.append(entry)
        return None

    def _enter(self, call: ComfyCall, forward: Forward, options: dict[str, Any]) -> tuple[CallRecord, Layer]:
        """Put the call on record, with what it is and whether it may be sparse."""
        tokens = forward.reader(call.q_len, call.kv_len)
        found = "inside another node's block patch" if options.get(IN_PATCH_KEY) else tokens
        layer = self._layers.locate(options, forward.counted, call.q_len, isinstance(found, TokenLayout))
        cause = why_dense(self._settings, call, found, layer, forward.why_dense)
        entry = CallRecord(forward.step, layer.number, Route.HANDED_ON, cause, None, call.q_len)
        if isinstance(found, TokenLayout):
            entry.known = found
        if isinstance(tokens, TokenLayout) and any(self._settings.emphasis):  # a patch may run the model's own block
            entry.emphasised = self._settings.emphasis.spans_in(tokens)
        self.record.entries.append(entry)
        return entry, layer

    def _on_kernels(
        self, backend: AttentionFn, call: ComfyCall, precision: str, sparse_in: Forward | None, entry: CallRecord
    ) -> Tensor | None:
        sparsity = place = None
        if sparse_in is not None:
            sparsity, place = sparsity_for(self._settings, call, entry, self.record), sparse_in.next_place(entry)
        watch = self._timing.start(call)
        out = self._dispatcher.attend(call, precision, sparsity, entry, place)
        if out is not None:
            self._timing.stop(watch, call, entry, backend)
        return out


def _note_idle_inputs(record: RunRecord, settings: Settings) -> None:
    """Those that name steps, layers or kinds of token which the pass did not have."""
    if settings.dense_steps.misses(record.steps):
        record.note(f"dense_steps names none of this sampler's steps, which are 0 to {record.steps - 1}.")
    depth = 1 + max((entry.layer for entry in record.entries if entry.layer is not None), default=-1)
    if depth and settings.dense_layers.misses(depth):
        record.note(f"dense_layers names none of this model's layers, which are 0 to {depth - 1}.")
    found = {span.kind for entry in record.entries for span in entry.emphasised}
    if record.entries and (missing := [kind for kind in settings.emphasis.kinds if kind not in found]):
        record.note(
            f"Winnow Emphasis changed nothing for {' and '.join(missing)}: Winnow found no such tokens in this "
            "model's self-attention."
        )
