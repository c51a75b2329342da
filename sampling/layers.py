"""Which of a model's blocks is running. Counting calls cannot tell: other nodes skip, repeat and split attention."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

Layers = Sequence[Sequence[nn.Module]]  # for each layer, its block and any other that shares its number

_ATTENTION = re.compile("attn|attention|qkv", re.IGNORECASE)
_SIDE_STACK = re.compile("refiner|text|txt|audio|vace|control|adapter|connector|encoder|embed", re.IGNORECASE)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def find_layers(model: nn.Module) -> Layers:
    """Guess an unknown model's blocks: they are the items of its outermost lists that have attention in them."""
    level = [uncompiled(model)]
    while level:
        children = [
            child for module in level for name, child in module.named_children() if not _SIDE_STACK.search(name)
        ]
        stacks = [child for child in children if isinstance(child, _CONTAINERS)]
        if layers := [[block] for stack in stacks for block in stack.children() if _has_attention(block)]:
            return layers
        level = children
    return []


def _has_attention(block: nn.Module) -> bool:
    """Some blocks, such as Flux's single ones, have no attention module, only a number of heads."""
    names = (name + type(module).__name__ for name, module in block.named_modules())
    return hasattr(block, "num_heads") or any(map(_ATTENTION.search, names))


@functools.cache
def _as_tensor(layer: int) -> Tensor:
    """torch.compile would bake an int into a graph that all blocks share. A tensor is an input of that graph."""
    with torch.inference_mode(False):
        return torch.tensor(layer, device="cpu")


def layer_of(marker: Tensor) -> int | None:
    layer = int(marker)
    return None if layer < 0 else layer


class RunningBlock:
    """Tracks which block of one model is running. A model runs on one thread at a time."""

    def __init__(self, layers: Layers = ()) -> None:
        self.layers = [[uncompiled(block) for block in blocks] for blocks in layers]
        self.marker = _as_tensor(-1)

    @property
    def layer(self) -> int | None:
        return layer_of(self.marker)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """The blocks have hooks only inside this context."""
        leave = _SetMarker(self, _as_tensor(-1))
        with contextlib.ExitStack() as hooks:
            hooks.callback(leave)
            for layer, blocks in enumerate(self.layers):
                for block in blocks:
                    hooks.enter_context(block.register_forward_pre_hook(_SetMarker(self, _as_tensor(layer))))
                    hooks.enter_context(block.register_forward_hook(leave))
            yield


# The block that torch.compile is tracing. Graphs outlive runs, so what they read must be found from a global.
TRACED_BLOCK = RunningBlock()


class _SetMarker:
    def __init__(self, running: RunningBlock, marker: Tensor) -> None:
        self.running, self.marker, self.outside = running, marker, _as_tensor(-1)

    def __call__(self, *hook_arguments: object) -> None:
        self.running.marker = self.marker
        TRACED_BLOCK.marker = self.marker if torch.compiler.is_compiling() else self.outside
