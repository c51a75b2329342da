"""Exact attention in PyTorch, for the library calls that the kernels refuse. It keeps gradients."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention  # bound now, since a user may put Winnow's in its place

from ..spec.call import Call, Result
from ..spec.layout import token_major

CHUNK_SCORES = 2**25  # logits held at once

_warned: set[str] = set()  # Python's own record of warnings is cleared whenever any library changes a filter


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=1)


# torch.compile then runs it while tracing. `assume_constant_result` sets this, but spends a second importing Dynamo.
vars(warn_once)["_dynamo_marked_constant"] = True


def run_in_pytorch(call: Call) -> Result:
    """Dense whatever `sparsity` asks; a caller's own pattern is honoured."""
    q, k, v, sink = call.q, call.k, call.v, call.sink
    if call.quantized is not None:
        q, k = (x.dequantize(v.dtype) for x in call.quantized)
    if sink is not None:
        k, v = torch.cat([k, sink.k], 2), torch.cat([v, sink.v], 2)
    if k.shape[1] != q.shape[1]:  # SDPA's own GQA falls back to a kernel that holds every logit
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    mask = None if call.mask is None else call.mask[(None,) * (4 - call.mask.ndim)]
    fits_sdpa = mask is None or (not call.causal and mask.dtype in (torch.bool, q.dtype))
    if fits_sdpa and call.pattern is None and not call.return_lse and call.softmax_scale > 0 and k.numel():
        out = scaled_dot_product_attention(q, k, v, mask, is_causal=call.causal, scale=call.softmax_scale)
        return Result(token_major(out))
    with torch.autocast(q.device.type, enabled=False):
        return _in_chunks(call, q, k, v, mask)


def _in_chunks(call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Result:
    """One chunk under torch.compile, where a loop would tie the graph to the number of keys."""
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = k.to(wide), v.to(wide)
    step = max(1, q.shape[2] if torch.compiler.is_compiling() else CHUNK_SCORES // max(1, k.shape[:3].numel()))
    outs, lses, row_sums = [], [], []
    for start in range(0, max(1, q.shape[2]), step):
        rows = torch.arange(start, min(start + step, q.shape[2]), device=q.device)
        logits = masked_logits(q[:, :, rows].to(wide) @ k.mT * call.softmax_scale, call, mask, rows)
        fully_masked = (logits == -math.inf).all(3, keepdim=True)
        logits = logits.masked_fill(fully_masked, 0)
        weights = logits.softmax(3)
        out = (weights @ v).masked_fill(fully_masked, 0)
        if not call.normalize:  # the highest weight is 1 over the row's sum
            row_sum = F.pad(weights, (0, 1)).amax(3, keepdim=True).masked_fill(fully_masked, 1).reciprocal()
            out = out * row_sum
            row_sums.append(row_sum[..., 0].float())
        outs.append(out.to(q.dtype if call.normalize else torch.float32).transpose(1, 2))
        lses.append(logits.logsumexp(3).masked_fill(fully_masked[..., 0], -math.inf).float())
    out = torch.cat(outs, 1).contiguous().transpose(1, 2)
    return Result(out, torch.cat(lses, 2), row_sum=torch.cat(row_sums, 2) if row_sums else None)


def masked_logits(logits: Tensor, call: Call, mask: Tensor | None, rows: Tensor) -> Tensor:
    columns = torch.arange(logits.shape[3], device=logits.device)
    if mask is not None:
        mask = mask if mask.shape[2] == 1 else mask[:, :, rows]
        logits = logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask
    own = columns < call.k.shape[2]  # a prefix comes after them
    if call.sink is not None and call.sink.bias is not None:
        logits = logits + call.sink.bias[..., None, None].where(own, 0)
    if call.causal:
        logits = logits.masked_fill(own & (columns > rows[:, None]), -math.inf)
    if call.pattern is not None:
        kept, (block_q, block_k) = call.pattern
        logits = logits.masked_fill(~kept[:, :, rows // block_q][..., columns // block_k], -math.inf)
    return logits
