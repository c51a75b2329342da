"""PyTorch's attention and the rival kernels. One that cannot take the whole call is left out, with the reason."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .call_options import Attend, CallOptions, Unavailable, heads_first

KITCHEN_HINT = "it is in comfy-kitchen 0.2.44"
KITCHEN_BLOCK = 64  # tokens


def sdpa(options: CallOptions) -> Attend:
    mask, scale = options.mask, options.scale

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if mask is not None and k.shape[1] != q.shape[1]:  # With a mask, SDPA's own GQA stores every logit.
            k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        grouped = k.shape[1] != q.shape[1]
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=grouped)

    return heads_first(attend)


def kitchen_sparse(options: CallOptions, *, reorder: bool = False, **settings: Any) -> Attend:
    """The kernel of ComfyUI's own sparse node. It can protect one run of blocks: here, a span at the front."""
    with _needs(KITCHEN_HINT):
        from comfy_kitchen import sol_attn, sol_attn_is_available
    if options.mask is not None:  # Its key_bias does not reach the blocks that it pools.
        raise Unavailable("it cannot apply this call's mask")
    blocks = math.ceil(dict(options.protected).get(0, 0) / KITCHEN_BLOCK)
    settings = {"scale": options.scale, "sink_blocks": [0, blocks], "sink_q": [0, blocks]} | settings
    if reorder:
        settings["key_order_from"] = blocks * KITCHEN_BLOCK

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if k.shape[2] != q.shape[2]:
            raise Unavailable("it needs as many k/v heads as query heads")
        if k.shape[1] < q.shape[1] or (reorder and k.shape[1] != q.shape[1]):
            raise Unavailable("it needs as many keys as queries")
        if not sol_attn_is_available(q.device, q.shape[-1]):  # sol_attn would silently run its slow PyTorch reference.
            raise Unavailable("it has no kernel for this device and head size")
        return sol_attn(q, k, v, **settings)

    return attend


def kitchen_int8(options: CallOptions) -> Attend:
    with _needs(KITCHEN_HINT):
        from comfy_kitchen import int8_attention
    return _gpu_only(heads_first(int8_attention, scale=options.scale, attn_mask=options.mask))


def sage(options: CallOptions) -> Attend:
    with _needs("pip install sageattention==1.0.6"):
        from sageattention import sageattn
    if options.mask is not None:  # It accepts any keyword, and would ignore a mask.
        raise Unavailable("it cannot apply this call's mask")
    return _gpu_only(heads_first(sageattn, sm_scale=options.scale))


@contextmanager
def _needs(hint: str) -> Iterator[None]:
    """Goes around the import of a rival, which may be missing, too old, or built for another PyTorch."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise Unavailable(f"{error.name} is not installed; {hint}") from error
    except ImportError as error:
        raise Unavailable(f"{str(error).removesuffix(f' ({error.path})')}; {hint}") from error


def _gpu_only(attend: Attend) -> Attend:
    def checked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not q.is_cuda:
            raise Unavailable("it needs a GPU")
        return attend(q, k, v)

    return checked
