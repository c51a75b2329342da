"""ComfyUI's side of one sampling pass: it follows the forwards, and offers their attention calls to the core."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import comfy.model_management
from comfy.patcher_extension import WrapperExecutor
from torch import Tensor, nn

from ..sampling.call import CallSite, Forward
from ..sampling.causes import Cause, Reason
from ..sampling.dispatch import PipelineHooks
from ..sampling.errors import log_and_ignore
from ..sampling.layers import RunningBlock, uncompiled
from ..sampling.record import CallRecord, Route, RunRecord
from ..sampling.run import Run
from ..sampling.schedule import Schedule
from ..sampling.settings import Settings
from ..sampling.stopwatch import Stopwatch
from ..sampling.tokens import TokenLayout
from .block_patches import IN_PATCH_KEY, marking_patches
from .call import AttentionFn, ComfyCall, Override, pass_through
from .capture.recorder import Recorder
from .compat import pause_malloc_graph, survives_out_of_memory
from .compile import TRACED_LAYER_KEY, active_override
from .conflicts import Takeover
from .families import CallResolver, family_of, layers_of, resolver_for
from .families.context_windows import clip_frames, window_of
from .families.layout import ForwardInputs
from .history import Captures
from .own_attention import choosing_modules, following_choices, own_attention
from .patch_names import name_of
from .pieces.calls import PIECE_KEY
from .pieces.saver import VramSaver
from .timing import Timing, start_stopwatch

FORWARD_KEY = "winnow_forward"
DEFAULT_BACKENDS = frozenset({"attention_pytorch", "attention_xformers"})  # what ComfyUI picks on a GPU, unasked

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class ComfyForward(NamedTuple):
    """One forward's state. It is kept in the forward's options, as several GPUs may run forwards at once."""

    forward: Forward
    resolve: CallResolver
    block: RunningBlock


class ComfyRun:
    def __init__(self, settings: Settings, schedule: Schedule, model: nn.Module, previous: Override | None) -> None:
        self._model, self._previous, self._family = model, previous, family_of(model)
        # Found now, as some block caches swap the model's list of blocks during each forward.
        self._block_of = functools.cache(lambda module: RunningBlock(layers_of(module)))
        # Without Winnow too, another node's override would take the place of the checkpoint's own attention.
        self._choosing_in = functools.cache(lambda module: choosing_modules(module) if previous is None else [])
        blocks = self._block_of(uncompiled(model)).layers
        layers, self.takeover = len(blocks), Takeover(blocks)
        self.override: Override | None = None  # Winnow's override, as it was put in the options
        hooks = PipelineHooks(comfy.model_management.processing_interrupted, pause_malloc_graph, survives_out_of_memory)
        self._run = Run(settings, schedule, layers, hooks)
        self.record = self._run.record
        self.record.family = self._family.name
        self._emphasis = settings.emphasis if any(settings.emphasis) else None
        self.saver = VramSaver(uncompiled(model), previous, settings.saves_vram)
        self._timing = Timing(self.record, previous)
        labels = self._family.name, type(uncompiled(model)).__name__
        self._recorders = [Recorder(request, schedule, layers, *labels) for request in settings.captures]
        self.captures: Captures = {}

    def apply_model(
        self,
        executor: WrapperExecutor,
        x: Tensor,
        t: Tensor,
        c_concat: Tensor | None = None,
        c_crossattn: Tensor | None = None,
        control: Any = None,
        transformer_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """ComfyUI's APPLY_MODEL wrapper. Reading sigma waits for the GPU, so it is done here, once a forward."""
        options = transformer_options or {}
        forward = self._run.begin_forward(float(options.get("sigmas", t).max()), x, window_of(options))
        model = uncompiled(executor.class_obj.diffusion_model)  # each GPU has a copy of its own
        context = c_crossattn if isinstance(c_crossattn, Tensor) else None
        frames = clip_frames(options, executor.class_obj)
        resolve = resolver_for(self._family, ForwardInputs(model, x, context, kwargs, options, frames))
        block = self._block_of(model)
        marks = marking_patches(options) if self._run.settings.sparsity or self._recorders else {}
        marked = options | {FORWARD_KEY: ComfyForward(forward, resolve, block)} | marks
        with (
            block.following(),
            following_choices(self._choosing_in(model)),
            active_override(self.attention, marked),
            self.saver.splitting(model, self.override),
        ):
            out = executor(x, t, c_concat, c_crossattn, control, marked, **kwargs)
        self.takeover.after_forward(model, options, self.override)
        return out

    def attention(self, backend: AttentionFn, *args: Any, **kwargs: Any) -> Tensor:
        """ComfyUI's attention override. A call that is passed through must cost only microseconds."""
        backend = own_attention() or backend
        out, (args, kwargs), watch = self._offer(backend, args, kwargs)
        if out is None:
            out = pass_through(self._previous, backend, args, kwargs)
            if watch is not None:
                watch.stop()
        return out

    def attend_containers(self, backend: Any, *args: Any, **kwargs: Any) -> Tensor:
        """For q, k and v in newer ComfyUI's containers, from which a backend takes them to free each one early.

        `backend` is the user's, still inside ComfyUI's wrapper, which hands it containers or tensors as it needs.
        """
        containers, rest = args[:3], args[3:]
        own = own_attention()
        out, (args, kwargs), watch = self._offer(
            own or backend.__wrapped__, (*(x.peek() for x in containers), *rest), kwargs
        )
        args = args[3:]  # no reference to q, k or v may stay here
        if out is not None:
            for container in containers:
                container.take()
            return out
        if self._previous is None:
            out = (own or backend)(*containers, *args, **kwargs)
        elif hasattr(self._previous, "container_function"):
            out = self._previous.container_function(*containers, *args, **kwargs)
        else:
            out = self._previous(backend.__wrapped__, *(x.take() for x in containers), *args, **kwargs)
        if watch is not None:
            watch.stop()
        return out

    def finish(self) -> RunRecord:
        self.override = None  # it refers to this run, which would keep the model alive until a garbage collection
        record = self._run.finish()
        self.takeover.finish(record)
        if self._previous is not None and any(entry.path is not Route.PASSED_THROUGH for entry in record.entries):
            record.override = name_of(self._previous)
        with log_and_ignore("read the times"):
            self._timing.close()
        with log_and_ignore("report the VRAM saved"):
            self.saver.finish(record)
        for recorder in self._recorders:
            with log_and_ignore("report a capture"):
                self.captures[recorder.node] = recorder.finish(record.stopped)
        return record

    def _offer(
        self, backend: AttentionFn, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Tensor | None, Arguments, Stopwatch | None]:
        """Returns the kernels' output or None, the arguments to pass through, and any stopwatch that times that."""
        options = kwargs.get("transformer_options") or {}
        current: ComfyForward | None = options.get(FORWARD_KEY)
        if current is None:
            self.record.entries.append(CallRecord(None, None, why_dense=Cause.OUTSIDE_MODEL, reason=Reason.NOT_SAMPLED))
            return None, (args, kwargs), None
        try:
            call = ComfyCall(*args, **kwargs)
        except (AttributeError, IndexError, TypeError, ZeroDivisionError):
            step = current.forward.step
            self.record.entries.append(CallRecord(step, None, why_dense=Cause.UNKNOWN_KIND, reason=Reason.UNREADABLE))
            return None, (args, kwargs), None

        piece = options.get(PIECE_KEY)
        site = self._locate(piece.whole(call) if piece else call, current, options, backend)
        if site.emphasised and self._emphasis:
            args, kwargs = call.biased(self._emphasis.key_bias(site.emphasised, call.kv_len, call.q.device))
            call = ComfyCall(*args, **kwargs)
        for recorder in self._recorders:
            recorder.see(call, site, options)

        decision = self._run.route(piece.whole(call) if piece else call, site)
        watch = None if decision.path is Route.PASSED_THROUGH else start_stopwatch(call)
        call.workspace = piece and piece.workspace
        out, entry = self._run.attend(call, site, decision)
        if piece:
            piece.entries.append(entry)
        if out is not None:
            self._timing.stop(watch, call, entry, backend)
            return out, (args, kwargs), None
        if decision.path is not Route.PASSED_THROUGH:
            comfy.model_management.throw_exception_if_processing_interrupted()
        return None, (args, kwargs), self._timing.start_passed_through(call, entry)

    def _locate(
        self, call: ComfyCall, current: ComfyForward, options: Mapping[str, Any], backend: AttentionFn
    ) -> CallSite:
        tokens = current.resolve(call.q_len, call.kv_len, call.masks_each_query)
        layer = options.get(TRACED_LAYER_KEY, current.block.layer)
        in_patch = layer is None and options.get(IN_PATCH_KEY)  # a cache's patch may run the model's own blocks
        if isinstance(tokens, TokenLayout) and not in_patch:
            layer = self._announced_layer(options) if layer is None else layer
            self.takeover.reached.add(layer)
        emphasised = self._emphasis.spans_in(tokens) if self._emphasis and isinstance(tokens, TokenLayout) else ()
        other_backend = self._previous is not None or getattr(backend, "__name__", None) not in DEFAULT_BACKENDS
        return CallSite(current.forward, layer, Cause.IN_BLOCK_PATCH if in_patch else tokens, emphasised, other_backend)

    def _announced_layer(self, options: Mapping[str, Any]) -> int | None:
        """ComfyUI's own block index, for a model that calls its blocks' methods directly, so that no hook runs."""
        if "block_index" not in options or "total_blocks" not in options:
            return None
        # Flux and its relatives number their double and their single blocks apart. Users see one stack.
        before = len(getattr(self._model, "double_blocks", ())) if options.get("block_type") == "single" else 0
        return before + int(options["block_index"])
