"""The part of a call that is worth its space on disk: one item of the batch, and if need be only some heads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from .capture_file import Capture
from .families.tokens import Tokens
from .host_call import HostCall

PROMPT = 0  # the host's number for the positive condition


def has_prompt(options: Mapping[str, Any]) -> bool:
    """When memory is short, each condition gets a forward of its own."""
    return PROMPT in _conditions(options)


def prompts_item(call: HostCall, tokens: Tokens, options: Mapping[str, Any], **labels: Any) -> Capture:
    """Views of the first item that the prompt conditions. Under CFG the negative's would double the file."""
    whole, conditions = call.to_kernel_call("16-bit", None), _conditions(options)
    batch, heads = whole.q.shape[:2]
    item = conditions.index(PROMPT) * (batch // len(conditions))
    q, k, v = (x[item : item + 1] for x in (whole.q, whole.k, whole.v))
    mask = None if whole.mask is None else _compact(whole.mask, batch, item)
    scale = None if call.scale is None else float(call.scale)
    return Capture(q, k, v, mask, scale, *tokens, call.may_quantize, source_batch=batch, source_heads=heads, **labels)


def heads_within(capture: Capture, size: float) -> Capture | None:
    """As many of the first heads as fit in `size` bytes, if any. Heads are independent, so each is exact alone."""
    group = capture.q.shape[1] // capture.k.shape[1]
    for kv_heads in range(capture.k.shape[1], 0, -1):
        q, mask = capture.q[:, : kv_heads * group], capture.mask
        mask = None if mask is None else mask[:, : kv_heads * group]
        part = replace(capture, q=q, k=capture.k[:, :kv_heads], v=capture.v[:, :kv_heads], mask=mask)
        if part.file_bytes <= size:
            return part
    return None


def _conditions(options: Mapping[str, Any]) -> list[int]:
    """One for each equal chunk of the batch."""
    return list(options.get("cond_or_uncond") or [PROMPT])


def _compact(mask: Tensor, batch: int, item: int) -> Tensor:
    """The item's mask in 4-D, without the axes that `expand` made: written out, they could outweigh q, k and v."""
    mask = mask[(None,) * (4 - mask.ndim)].expand(batch, -1, -1, -1)[item : item + 1]
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
