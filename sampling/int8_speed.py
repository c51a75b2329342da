"""Where dense `int8` beats PyTorch's attention by a twentieth or more. An unmeasured shape counts as slower."""

import torch

from ..kernels.device.ladder import hardware_of
from .call import AttentionCall

CPU, HOPPER, GEFORCE, UNMEASURED = "CPU", "Hopper", "GeForce", "unmeasured"
# By head dim, from `winnow bench --only int8`. GeForce's row is from the proxy, against FlashAttention.
INT8_MIN_TOKENS = {
    HOPPER: {80: 16384, 96: 16384, 128: 16384},
    GEFORCE: {40: 8192, 64: 8192, 128: 8192},
}
# The least batch * q_len * kv_len * width. In a call of under a millisecond, launching costs more than 8 bits save.
INT8_MIN_WORK = 2 * 8192**2 * 10 * 64


def architecture(device: torch.device) -> str:
    return CPU if device.type == "cpu" else hardware_of(device).measured_as


def int8_is_faster(gpu: str, call: AttentionCall) -> bool:
    min_tokens = INT8_MIN_TOKENS.get(gpu, {}).get(call.head_dim)
    if min_tokens is None or min(call.q_len, call.kv_len) < min_tokens:
        return False
    return call.q.numel() * call.kv_len >= INT8_MIN_WORK
