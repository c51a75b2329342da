"""Runs a model's modules in pieces during one sampling pass, where a check shows that this gives their own result."""

import contextlib
import functools
import inspect
import logging
import traceback
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

import comfy.ldm.modules.attention
import comfy.model_management
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...sampling.errors import log_and_ignore
from ...sampling.layers import uncompiled
from ...sampling.record import RunRecord, SavedVram
from ..call import SLOT, AttentionFn, Override
from ..compat import pause_malloc_graph
from ..patch_names import function_of, name_of
from ..probe import is_plain_backend
from .by_tokens import ByTokens
from .calls import Piece, joined_entries
from .models import Footprint, Target, footprint_of, targets_in
from .split import OPTIONS, Arguments, Job, Split
from .weights import MustRunWhole, replacement_of

MIN_TOKENS = 12288  # A shorter call needs little more memory than its pieces and their workspace would.
CHECKED_TOKENS, CHECKED_PIECES = 96, 3
# Of the relative error. It allows for 16-bit rounding, but not for an 8-bit input whose scale changes with the piece.
TOLERANCE = 0.02
SAME_LENGTH = 1 / 8  # Calls whose lengths differ by less are split alike.
DIFFERS = "it gives another result in pieces, with this ComfyUI and these weights"

logger = logging.getLogger("winnow")


class VramSaver:
    """Lives for one pass. `previous` is the attention override that was there before Winnow's."""

    def __init__(self, model: nn.Module, previous: Override | None, is_on: bool) -> None:
        self._previous, self._footprint = previous, None
        with log_and_ignore("read the model's widths"):
            self._footprint = footprint_of(model) if is_on else None
        self._is_compiled = False
        self._name_of = functools.cache(name_of)
        self._most_tokens = self._value_bytes = 0  # of the largest input that was split by tokens, batch included
        self._targets: dict[nn.Module, list[Target]] = {}  # Each GPU has a copy of the model.
        self._checked: dict[Hashable, str | None] = {}  # for each kind of call, why it runs whole
        self._whole: dict[str, dict[str, None]] = {}  # for each reason, the names of the modules that it kept whole
        self._lengths: dict[Split, list[int]] = {}  # of the calls that were long enough
        self._splits: list[list[Piece]] = []

    def step_aside(self) -> None:
        """For a model under torch.compile, which would trace each piece and each stand-in anew."""
        self._is_compiled = True

    def footprint(self, tokens: int) -> Footprint | None:
        """None if a forward of this length will run whole."""
        return None if self._is_compiled or tokens < MIN_TOKENS else self._footprint

    @contextlib.contextmanager
    def splitting(self, model: nn.Module, override: Override | None) -> Iterator[None]:
        """The model is changed only inside this context, which is one forward. `override` is Winnow's own."""
        with contextlib.ExitStack() as stack:
            for target in self._targets_in(model):
                module, method, split = target
                if patch := replacement_of(module, method):
                    self._keep_whole(split.name, f"{self._name_of(function_of(patch))} has replaced it")
                    continue
                stack.callback(_restore, module, method, vars(module).get(method))
                vars(module)[method] = functools.partial(self._call, target, getattr(module, method), override)
            yield

    def finish(self, record: RunRecord) -> None:
        record.entries = joined_entries(record.entries, self._splits)
        if self._footprint and self._is_compiled and any(entry.tokens >= MIN_TOKENS for entry in record.entries):
            record.saved_vram = SavedVram(0, ("The model ran whole, because torch.compile is on.",))
        if self._footprint is None or not self._lengths:
            return
        whole = tuple(f"The {' and the '.join(names)} ran whole, because {why}." for why, names in self._whole.items())
        saved = self._footprint.saved(self._most_tokens) * self._value_bytes
        record.saved_vram = SavedVram(0 if whole else saved, whole)

    def _targets_in(self, model: nn.Module) -> list[Target]:
        if self._footprint is None or self._is_compiled:
            return []
        if model not in self._targets:
            # Other packs' compile nodes swap each block for a compiled one.
            self._is_compiled = any(uncompiled(module) is not module for module in model.modules())
            self._targets[model] = [] if self._is_compiled else list(targets_in(model))
        return self._targets[model]

    def _call(
        self, target: Target, own: Callable[..., Any], override: Override | None, *args: Any, **kwargs: Any
    ) -> Any:
        if not (torch.compiler.is_compiling() or torch.is_grad_enabled()):
            kind = None
            try:
                arguments = dict(zip(_parameters(function_of(own)), args, strict=False)) | kwargs
                if job := self._job(target, own, arguments):
                    kind = _kind_of(target, arguments)
                    self._require_free(target, arguments, override)
                    return self._run_checked(target, job, kind)
            except MustRunWhole as why:
                self._keep_whole(target.split.name, str(why))
            except Exception as error:
                if comfy.model_management.is_oom(error) or type(error).__name__ == "InterruptProcessingException":
                    raise
                logger.debug("Winnow could not split the %s:\n%s", target.split.name, traceback.format_exc())
                self._checked[kind] = DIFFERS
                self._keep_whole(target.split.name, DIFFERS)
        return own(*args, **kwargs)

    def _job(self, target: Target, own: Callable[..., Any], arguments: Arguments) -> Job | None:
        """None if there is nothing to save.

        Conditions differ by the length of their prompts. They must group their heads alike, to share their plans.
        """
        tokens, lengths = target.split.tokens(arguments), self._lengths.get(target.split, [])
        usual = next((seen for seen in lengths if abs(seen - tokens) < SAME_LENGTH * seen), tokens)
        if usual < MIN_TOKENS:
            return None
        if usual not in lengths:
            self._lengths[target.split] = [*lengths, usual]
        assert self._footprint is not None
        job = Job(target.module, own, arguments, usual, self._footprint.room)
        return None if target.split.fits_whole(job) else job

    def _require_free(self, target: Target, arguments: Arguments, override: Override | None) -> None:
        """Raises MustRunWhole if anything else may depend on seeing the call whole."""
        split, options = target.split, arguments.get(OPTIONS)
        for name in () if split.shared is None else arguments.keys() - {OPTIONS, *split.token_axes, *split.shared}:
            if any(isinstance(value, Tensor) for value in tree_leaves(arguments[name])):
                raise MustRunWhole(f"Winnow does not know its input {name}")
        if options is None:
            return
        patches = [patch for kind in split.needs_whole for patch in options.get("patches", {}).get(kind, ())]
        overrides = [self._previous if options.get(SLOT) is override else options.get(SLOT)]
        patches += [other for other in overrides if other is not None and not is_plain_backend(other)]
        if patches:
            raise MustRunWhole(f"{self._name_of(function_of(patches[0]))} may need all of it at once")

    def _run_checked(self, target: Target, job: Job, kind: Hashable) -> Any:
        if kind not in self._checked:
            with pause_malloc_graph():
                self._checked[kind] = None if _gives_own_result(target, job) else DIFFERS
        if why := self._checked[kind]:
            raise MustRunWhole(why)
        result = target.split.run(job)
        if job.pieces:
            self._splits.append(job.pieces)
        if isinstance(target.split, ByTokens):
            x = target.split.main_input(job.arguments)
            self._most_tokens, self._value_bytes = max(self._most_tokens, x.shape[:-1].numel()), x.element_size()
        return result

    def _keep_whole(self, name: str, why: str) -> None:
        self._whole.setdefault(why, {})[name] = None


def _gives_own_result(target: Target, job: Job) -> bool:
    """Compares a few tokens in pieces with the module's own method. PyTorch attends both, off the record."""
    options = {OPTIONS: job.arguments[OPTIONS] | {SLOT: _attend_in_pytorch}} if OPTIONS in job.arguments else {}
    ours, its_own = (target.split.sample(job.arguments, CHECKED_TOKENS) | options for _ in range(2))
    small = replace(job, arguments=ours, tokens=CHECKED_TOKENS, fewest_pieces=CHECKED_PIECES, pieces=[])
    results, due = tree_leaves(target.split.run(small)), tree_leaves(job.own(**its_own))
    return len(results) == len(due) and all(map(_is_close, results, due))


def _is_close(result: Any, due: Any) -> bool:
    if not isinstance(due, Tensor):
        return bool(result == due)
    if (result.shape, result.dtype) != (due.shape, due.dtype):
        return False
    return bool((result.float() - due.float()).norm() <= TOLERANCE * due.float().norm())


def _attend_in_pytorch(backend: AttentionFn, *args: Any, **kwargs: Any) -> Tensor:
    return comfy.ldm.modules.attention.attention_pytorch(*args, **kwargs)


def _kind_of(target: Target, arguments: Arguments) -> Hashable:
    """Calls of one kind run the same code on the same kinds of weight, so one check serves them all."""
    layers = target.module.modules() if target.method == "forward" else ()
    given = tuple(name for name, value in arguments.items() if value is not None)
    return target.split, given, tuple(map(_layer_kind, layers))


def _layer_kind(layer: nn.Module) -> tuple[Any, ...]:
    weight, attributes = layer._parameters.get("weight"), vars(layer)
    stored = None if weight is None else (type(weight), weight.dtype, weight.device)
    quantised = attributes.get("layout_type"), "input_scale" in layer._parameters
    return type(layer), stored, quantised, bool(attributes.get("weight_function")), "forward" in attributes


@functools.cache
def _parameters(method: Callable[..., Any]) -> list[str]:
    """The names of a method's positional arguments. ComfyUI's layers take theirs as `*args`."""
    names = inspect.getfullargspec(method).args[1:]
    return names or ["input"]


def _restore(module: nn.Module, method: str, earlier: Any) -> None:
    vars(module).pop(method, None)
    if earlier is not None:
        vars(module)[method] = earlier
