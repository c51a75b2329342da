"""The attention that a checkpoint or a LoRA names for a module, in newer ComfyUI's `comfy_attention`.

ComfyUI drops that choice wherever there is an override, and does not tell the override of it. So hooks follow which
module is running, and a call that Winnow passes through goes to that module's choice.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from torch import nn

from .call import AttentionFn

ATTRIBUTE = "comfy_attention"


class _Running(threading.local):
    def __init__(self) -> None:
        self.choices: list[AttentionFn | None] = []  # of the modules that are running, the innermost last


_running = _Running()


def named_attentions(patcher: ModelPatcher) -> list[AttentionFn]:
    """For a model that is not loaded yet. A LoRA names its choice in an object patch."""
    names = [name for name, module in patcher.model.named_modules() if hasattr(module, ATTRIBUTE)]
    choices = (getattr(patcher.get_model_object(f"{name}.{ATTRIBUTE}"), "function", None) for name in names)
    return [choice for choice in choices if choice is not None]


def choosing_modules(model: nn.Module) -> list[nn.Module]:
    """The modules of a loaded model that can name an attention, or none if none does."""
    modules = [module for module in model.modules() if hasattr(module, ATTRIBUTE)]
    return modules if any(map(_choice_of, modules)) else []


@contextlib.contextmanager
def following_choices(modules: Sequence[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        hooks.callback(_running.choices.clear)
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(_enter))
            hooks.enter_context(module.register_forward_hook(_leave))
        yield


def own_attention() -> AttentionFn | None:
    """The choice of the module that is running on this thread."""
    return _running.choices[-1] if _running.choices else None


def _choice_of(module: nn.Module) -> AttentionFn | None:
    return getattr(getattr(module, ATTRIBUTE), "function", None)


@torch.compiler.disable
def _enter(module: nn.Module, *hook_arguments: Any) -> None:
    _running.choices.append(_choice_of(module))


@torch.compiler.disable
def _leave(*hook_arguments: Any) -> None:
    _running.choices.pop()
