"""What compiling costs on the node's default path. The process must be new, and its Triton cache empty."""

import os
import time
from pathlib import Path

import torch

from .contenders import CONTENDERS, DEFAULT_PRESET
from .failures import require_finite
from .inputs import DTYPES, Input, Shape, fit, make_tensors
from .results import FirstRunTable, NewLength

FIRST = Input("first", Shape(1, 32760, 12, 128))  # Wan 1.3B at 480p
# Shorter and longer; odd, a power of two, and a multiple of 4 and of 16.
GPU_LENGTHS, CPU_LENGTHS = (12289, 16384, 49140, 75600), (513,)


def environment(cache: str) -> dict[str, str]:
    """Line information stays on, as it is for users: leaving it out shortens a compile."""
    kept = {name: value for name, value in os.environ.items() if name != "TRITON_DISABLE_LINE_INFO"}
    return kept | {"TRITON_CACHE_DIR": cache}


def measure_first_run(device: torch.device, dtype: str) -> FirstRunTable:
    cache, source = Path(os.environ["TRITON_CACHE_DIR"]), fit(FIRST, device)
    first, later = (_seconds(source.shape, device, dtype) for _ in range(2))
    kernels = len(list(cache.rglob("*.cubin")))
    if device.type == "cuda" and not kernels:
        raise ValueError("the first call put no kernel in the empty cache, so it did not compile one")
    lengths = []
    for tokens in GPU_LENGTHS if device.type == "cuda" else CPU_LENGTHS:
        before = set(cache.iterdir())
        _seconds(source.shape._replace(tokens=tokens), device, dtype)
        lengths.append(NewLength(tokens, len(set(cache.iterdir()) - before)))
    return FirstRunTable(source.shape, dtype, first, later, kernels, lengths)


def _seconds(shape: Shape, device: torch.device, dtype: str) -> float:
    """Of a plan and a call, by the wall clock: kernels compile in threads."""
    q, k, v = (x.to(DTYPES[dtype]) for x in make_tensors(Input(str(shape), shape), device))
    require_finite(v)  # which waits for the GPU
    start = time.perf_counter()
    require_finite(CONTENDERS[DEFAULT_PRESET].start()(q, k, v))
    return time.perf_counter() - start
