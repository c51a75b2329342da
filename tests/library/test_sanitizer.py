"""No kernel touches memory that is not its own, at awkward shapes. This file is also the program that is watched."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import package  # noqa: F401

from numerics import qkv

from winnow_attention import Sparsity, attention, quantize_fp8, sink_attention
from winnow_attention.kernels.device import ladder

LENGTHS = ((1, 1), (129, 65), (257, 1001), (2178, 2178))
CALLS = {
    "16-bit": lambda q, k, v: attention(q, k, v, causal=True, return_lse=True, strict=True)[0],
    "fp8": lambda q, k, v: attention(*(x[..., :40] for x in (q, k, v)), precision="fp8", strict=True),
    "quantized": lambda q, k, v: attention(quantize_fp8(q, "head"), quantize_fp8(k), v, strict=True),
    "sink": lambda q, k, v: sink_attention(q, k, v, prefix=(v[:, :, 1:], k[:, :, 1:]), bias=1, window_length=99)[0],
    "sla": lambda q, k, v: attention(q, k, v, sparsity=Sparsity("sla", 0.3, block_size=(32, 32)), strict=True),
    "guarded sla": lambda q, k, v: attention(
        q, k, v, sparsity=Sparsity("sla", 0.3, 0.2, protected=[(1, 9)]), strict=True
    ),
    "clustered fp8": lambda q, k, v: attention(
        *(x[..., :40] for x in (q, k, v)),
        precision="fp8",
        sparsity=Sparsity(density=0.99, error_limit=0),
        return_lse=True,
        strict=True,
    )[0],
    "int8-full": lambda q, k, v: attention(q, k, v, precision="int8-full", strict=True),
    "clustered int8-full": lambda q, k, v: attention(
        q, k, v, precision="int8-full", sparsity=Sparsity(protected=[(1, 9)], grid=(10, 7, 31)), strict=True
    ),
    "clustered": lambda q, k, v: attention(
        q, k, v, mask=k[:, :1, None, :, 0] > -1, precision="int8", sparsity=Sparsity(protected=[(1, 9)]), strict=True
    ),
}


def main(name):
    here = ladder.hardware_of(torch.device("cuda"))
    for hardware in dict.fromkeys([here, here._replace(tma=False)]):
        for lengths in LENGTHS:
            inputs = qkv(*lengths, batch=2, heads=4, kv_heads=2, dim=128, dtype=torch.bfloat16)
            with ladder.override_hardware(hardware):
                assert CALLS[name](*inputs).isfinite().all()


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer, from the CUDA toolkit")
@pytest.mark.parametrize("name", CALLS)
def test_compute_sanitizer_finds_nothing(kernels, name):
    main(name)  # compiles, which would be slow under the sanitizer
    command = ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=1", sys.executable, __file__, name]
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or a stray access would land in the cache
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout[:5000] + done.stderr[-3000:]


if __name__ == "__main__":
    main(sys.argv[1])
