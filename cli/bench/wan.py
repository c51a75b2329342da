"""Times whole sampling steps of a full-size Wan model in ComfyUI: unpatched, with a rival, and with Winnow's node."""

import logging
import math
import statistics
import time
from typing import Any

import comfy.sample
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...demo.model import latent_shape
from ...demo.wan_checkpoint import TEXT_DIM
from ...nodes import WinnowAttention
from ...patches.install import SLOT, last_record
from ...sampling.plan_cache import PLAN_LIFETIME
from ...sampling.record import Route, RunRecord
from ..progress import say
from .contenders import BASELINE, CONTENDERS, DEFAULT_PRESET
from .failures import noting_failure, require_finite
from .inputs import DTYPES
from .results import WanRow, WanTable
from .rivals import Attend, kitchen_kernels
from .wan_model import load_random_wan
from .wan_sizes import CPU_SIZE, SIZES, WanSize

RIVAL = "kitchen-top10"
ROWS = {BASELINE: BASELINE, RIVAL: RIVAL, "clustered": DEFAULT_PRESET, "sla": "sla"}  # each with its contender
FIXED_TENTH = {"quality": "custom", "density": 0.1, "error_limit": 0.0, "min_tokens": 0}
STEPS = 1 + PLAN_LIFETIME  # the first compiles, and is not timed; one of the others plans


def measure_wan(name: str, device: torch.device, dtype: str) -> WanTable:
    logging.getLogger("winnow").setLevel(logging.ERROR)  # the table says what the log lines would
    name, size = (name, SIZES[name]) if device.type == "cuda" else ("tiny", CPU_SIZE)
    say(f"Making Wan {name}")
    model = load_random_wan(size, device, DTYPES[dtype])
    rows = [WanRow(row) for row in ROWS]
    for row in rows:
        say(f"Sampling with {row.name}")
        with noting_failure(CONTENDERS[ROWS[row.name]], row, device):
            _measure(row, model, size, device)
    parameters = sum(weight.numel() for weight in model.model.diffusion_model.parameters())
    return WanTable(name, parameters, size.layers, math.prod(size.grid), dtype, STEPS - 1, rows)


def _measure(row: WanRow, model: ModelPatcher, size: WanSize, device: torch.device) -> None:
    """A row gets its time only once every self-attention call is known to have taken its path."""
    due = size.layers * STEPS
    if row.name == BASELINE:
        figures = _sample(model, size, device)
    elif row.name == RIVAL:
        override, patched = _SelfAttentionOverride(CONTENDERS[RIVAL].start()), model.clone()
        patched.model_options.setdefault("transformer_options", {})[SLOT] = override
        figures = _sample(patched, size, device)
        if override.calls != due:
            raise ValueError(f"it served {override.calls} of {due} self-attention calls")
        row.sparse_calls = override.calls
    else:
        patched = WinnowAttention.execute(model, method=row.name, **FIXED_TENTH)[0]
        figures = _sample(patched, size, device)
        read_record(row, last_record(patched) or RunRecord(), due, on_triton=device.type == "cuda")
    row.seconds_per_step, row.cpu_seconds_per_step, row.peak_gigabytes = figures


def read_record(row: WanRow, record: RunRecord, due: int, on_triton: bool) -> None:
    sparse = [entry for entry in record.on(Route.SPARSE) if entry.triton or not on_triton]
    if len(sparse) != due:
        reasons = {entry.reason for entry in record.entries if entry.reason and entry.why_dense is None}
        raise ValueError("; ".join([f"{len(sparse)} of {due} self-attention calls ran sparse on Triton", *reasons]))
    densities = [entry.density for entry in sparse if entry.density is not None]
    row.sparse_calls, row.density = len(sparse), statistics.fmean(densities) if densities else None
    row.timed_plans = sum(entry.planned for entry in sparse if entry.step)


class _SelfAttentionOverride:
    def __init__(self, attend: Attend) -> None:
        self._attend, self.calls = attend, 0

    def __call__(self, backend: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, **options: Any) -> Tensor:
        """q, k, v and the output are (batch, tokens, heads * head_dim)."""
        if q.shape[1] != k.shape[1]:
            return backend(q, k, v, heads, **options)
        self.calls += 1
        with kitchen_kernels():  # for this call alone, so that the rest of the model runs as in the other rows
            return self._attend(*(x.unflatten(2, (heads, -1)) for x in (q, k, v))).flatten(2)


def _sample(model: ModelPatcher, size: WanSize, device: torch.device) -> tuple[float, float, float | None]:
    """From the end of the first step on: seconds for a step, those that the CPU took to queue it, and the peak GB."""
    on_gpu, queued, ends = device.type == "cuda", list[float](), list[float]()

    def end_step(*_: Any) -> None:
        queued.append(time.perf_counter())
        if on_gpu:
            torch.cuda.synchronize()
            if not ends:
                torch.cuda.reset_peak_memory_stats()
        ends.append(time.perf_counter())

    empty = torch.zeros(latent_shape(size.grid))
    text = [[torch.randn(1, size.text_tokens, TEXT_DIM, generator=torch.Generator().manual_seed(0)), {}]]
    noise, options = comfy.sample.prepare_noise(empty, 0), {"callback": end_step, "disable_pbar": True, "seed": 0}
    require_finite(comfy.sample.sample(model, noise, STEPS, 1.0, "euler", "simple", text, text, empty, **options))
    whole, on_cpu = ((sum(times[1:]) - sum(ends[:-1])) / (STEPS - 1) for times in (ends, queued))
    return whole, on_cpu, torch.cuda.max_memory_allocated() / 1e9 if on_gpu else None
