"""Where dense `int8` beats PyTorch's attention by a twentieth or more. A shape that was not measured does not gain."""

import functools

import torch

from ..kernels.device.support import capability, device_kind
from .call import ComfyCall

CPU, HOPPER, GEFORCE, UNMEASURED = "CPU", "Hopper", "GeForce", "unmeasured"
# By head dim, from `winnow bench --only int8`. GeForce's row is from the proxy, against FlashAttention.
FEWEST_TOKENS = {
    HOPPER: {80: 16384, 96: 16384, 128: 16384},
    GEFORCE: {40: 8192, 64: 8192, 128: 8192},
}
LEAST_WORK = 2 * 8192**2 * 10 * 64  # batch * q_len * kv_len * width: about a millisecond, or Python's time tells


@functools.cache
def architecture(device: torch.device) -> str:
    kind = device_kind(device)
    if kind == "cpu":
        return CPU
    if kind != "cuda":
        return UNMEASURED
    return {8: GEFORCE, 9: HOPPER, 12: GEFORCE}.get(capability(device)[0], UNMEASURED)


def int8_gains(gpu: str, call: ComfyCall) -> bool:
    fewest = FEWEST_TOKENS.get(gpu, {}).get(call.head_dim)
    if fewest is None or min(call.q_len, call.kv_len) < fewest:
        return False
    return call.q.numel() * call.kv_len >= LEAST_WORK
