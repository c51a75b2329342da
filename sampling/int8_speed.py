"""Where a dense call in 8 bits beats PyTorch's attention by a twentieth or more. Any other shape counts as slower."""

from typing import NamedTuple

import torch

from ..kernels.device.ladder import hardware_of

CPU, HOPPER, GEFORCE, UNMEASURED = "CPU", "Hopper", "GeForce", "unmeasured"


class CallSize(NamedTuple):
    queries: int  # with few, quantising k and v costs more than it saves
    keys: int  # with few, the time goes to reading q and writing the output
    work: float  # batch * heads * queries * keys * head_dim; with little, the time goes to launching


# The least call that gains, by head dim: from `winnow bench` on Hopper, and `benchmarks/run templates` for GeForce.
GAINS_FROM = {
    HOPPER: dict.fromkeys((80, 96, 128), CallSize(16384, 16384, 8.5e10)),
    GEFORCE: dict.fromkeys((40, 64, 96, 128), CallSize(1024, 256, 1e10)),
}


def architecture(device: torch.device) -> str:
    return CPU if device.type == "cpu" else hardware_of(device).measured_as


def int8_is_faster(gpu: str, heads: int, q_len: int, kv_len: int, head_dim: int) -> bool:
    """`heads` counts those of every item of the batch."""
    least = GAINS_FROM.get(gpu, {}).get(head_dim)
    if least is None:
        return False
    return q_len >= least.queries and kv_len >= least.keys and heads * q_len * kv_len * head_dim >= least.work
