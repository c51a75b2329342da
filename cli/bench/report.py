"""The results as Markdown tables, or as JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import metadata

import torch

from ...kernels.spans import total
from . import library
from .contenders import CONTENDERS, PRESET_NAMES
from .inputs import REFERENCE
from .kept_plan import CALLS_PER_PLAN
from .results import CallRow, CallTable, CaptureTable, ClipRow, ClipTable, LibraryTable, OverheadTable, Table
from .schedule import Steps
from .targets import Verdict

PACKAGES = ("triton", "triton-windows", "comfy-kitchen", "sageattention")
GUARDED = (*PRESET_NAMES, "balanced-replan")
TITLES = {name: contender.title for name, contender in CONTENDERS.items()} | library.TITLES


@dataclass(frozen=True)
class Machine:
    device: str
    versions: dict[str, str]
    kernels: bool  # False means that the torch twins ran in their place
    proxy: bool


def describe_machine(device: torch.device, proxy: bool) -> Machine:
    versions = {"torch": str(torch.__version__)}
    for package in PACKAGES:
        if found := next(iter(metadata.distributions(name=package)), None):
            versions[package] = found.version
    on_gpu = device.type == "cuda"
    return Machine(torch.cuda.get_device_name() if on_gpu else "CPU", versions, on_gpu, proxy)


def as_json(machine: Machine, tables: Sequence[Table], verdicts: Sequence[Verdict]) -> str:
    results = {
        "machine": asdict(machine),
        "calls": [asdict(table) for table in tables if isinstance(table, CallTable)],
        "captures": [asdict(table) for table in tables if isinstance(table, CaptureTable)],
        "library": [asdict(table) for table in tables if isinstance(table, LibraryTable)],
        "clips": [asdict(table) for table in tables if isinstance(table, ClipTable)],
        "overhead": [asdict(table) for table in tables if isinstance(table, OverheadTable)],
        "targets": [asdict(verdict) for verdict in verdicts],
    }
    # JSON has no infinity: the PSNR of an identical clip becomes null.
    return json.dumps(json.loads(json.dumps(results), parse_constant=lambda _: None), indent=2)


def machine_text(machine: Machine) -> str:
    lines = [f"{machine.device}; {', '.join(f'{name} {version}' for name, version in machine.versions.items())}"]
    if not machine.kernels:
        lines += ["No GPU: Winnow's rows are its torch twins, not its kernels. They show the error, not the speed."]
    if machine.proxy:
        lines += ["GeForce proxy: no Hopper instructions, a GeForce card's shared memory, and SDPA without cuDNN."]
    lines += ["Error is relative to float32 attention. Memory is the peak beyond inputs and output, in sizes of q."]
    lines += [f"The presets make one plan for {CALLS_PER_PLAN} calls, and their time and memory include it."]
    return "\n".join(lines)


def table_text(table: Table) -> str:
    if isinstance(table, OverheadTable):
        return _overhead_text(table)
    if isinstance(table, CaptureTable):
        return _capture_text(table)
    if isinstance(table, LibraryTable):
        return _library_text(table)
    return _calls_text(table) if isinstance(table, CallTable) else _clips_text(table)


def verdicts_text(verdicts: Sequence[Verdict]) -> str:
    if not verdicts:
        return "\nNo target can be judged from this run: they need a GPU, and most need the reference input."
    rows = [
        [f"{v.code} {v.title}", v.dtype, f"{v.value:.4g}", f"{v.relation} {v.bound:g}", "met" if v.met else "not met"]
        for v in verdicts
    ]
    return "\nTargets, set for an H100 or H200\n\n" + _grid(["Target", "dtype", "Measured", "Goal", "Result"], rows)


def _calls_text(table: CallTable) -> str:
    kind = "activations of the toy video model, a stand-in" if table.input == REFERENCE else "Gaussian"
    title = f"{table.input} ({kind}): {'x'.join(map(str, table.shape))}, {table.dtype}"
    grid = _calls_grid(table.rows)
    if table.input != REFERENCE and any(row.name in GUARDED for row in table.rows):
        grid += "\n\nGaussian input has no structure, so the presets' guard raises their density, as far as dense."
    return _section(f"{title}; {table.note}" if table.note else title, grid, table.rows)


def _capture_text(table: CaptureTable) -> str:
    _, q_len, heads, _ = table.shape
    facts = [table.model] if table.model else []
    facts += [f"{name} {index}" for name, index in (("layer", table.layer), ("step", table.step)) if index is not None]
    facts += ["x".join(map(str, table.shape)), table.dtype]
    facts += [f"{table.kv_len} keys"] if table.kv_len != q_len else []
    facts += [f"{heads // table.kv_heads} heads to a k/v head"] if table.kv_heads != heads else []
    facts += ["masked"] if table.masked else []
    facts += [] if table.scale is None else [f"scale {table.scale:g}"]
    facts += [f"{total(table.protected)} protected tokens"] if table.protected else []
    grid = "\n\n".join(filter(None, [_calls_grid(table.rows), "\n".join(table.notes)]))
    return _section(f"{table.path}: {', '.join(facts)}", grid, table.rows)


def _library_text(table: LibraryTable) -> str:
    subject = "FP8" if table.subject == "fp8" else "Self-attention modules with their projections"
    title = f"{subject} (Gaussian): {'x'.join(map(str, table.shape))}, {table.dtype}{', causal' * table.causal}"
    grid = _calls_grid(table.rows)
    if any(row.name == "module-sla" and not row.failure for row in table.rows):
        grid += "\n\nGaussian input has no structure, so the sparse row shows its speed, and not a model's error."
    return _section(f"{title}; {table.note}" if table.note else title, grid, table.rows)


def _calls_grid(rows: Sequence[CallRow]) -> str:
    """Speeds are over that of the first row, which is PyTorch's."""
    baseline, lines = rows[0].milliseconds, []
    for row in rows:
        if row.milliseconds is not None:
            speed = "" if baseline is None or row.error is None else f"{baseline / row.milliseconds:.2f}x"
            error = "" if row.error is None else f"{row.error:.4f}"
            memory = "" if row.extra_memory is None else f"{row.extra_memory:.2f}"
            lines.append([_row_title(row), f"{row.milliseconds:.3f}", speed, error, memory])
    return _grid(["Attention", "ms", "Speed", "Error", "Memory"], lines)


def _clips_text(table: ClipTable) -> str:
    title = (
        f"Clips of the toy video model, a stand-in: {'x'.join(map(str, table.grid))} tokens, {table.dtype}, "
        f"{Steps(table.steps, table.split)} steps with the first {table.dense_steps} dense (on int8 for Winnow's "
        f"sparse rows, else on SDPA), seeds 0-{table.seeds - 1} in one batch"
    )
    rows = [
        [_row_title(row), _decibels([row.psnr]), f"{row.milliseconds:.1f}", _decibels(row.psnr_by_seed or [])]
        for row in table.rows
        if row.psnr is not None
    ]
    header = ["Attention", "PSNR against SDPA, dB", "Attention in a clip, ms", "PSNR of each seed"]
    return _section(title, _grid(header, rows), table.rows)


def _overhead_text(table: OverheadTable) -> str:
    title = f"Calls handed on in ComfyUI, to a backend that does nothing: microseconds, over {table.calls:,} calls"
    rows = []
    for row in table.rows:
        times = (row.plain_microseconds, row.patched_microseconds, row.added_microseconds)
        rows.append([row.name, f"{row.q_len}x{row.kv_len}", *(f"{time:.1f}" for time in times)])
    return _section(title, _grid(["Call", "Queries x keys", "Without Winnow", "With Winnow", "Added"], rows), [])


def _decibels(values: Sequence[float]) -> str:
    return " ".join("same" if value == math.inf else f"{value:.1f}" for value in values)


def _row_title(row: CallRow | ClipRow) -> str:
    if isinstance(row, ClipRow) and row.early_limit is not None:
        return f"{TITLES[row.name]}, limit {row.early_limit:g} in place of dense steps"
    return TITLES[row.name]


def _section(title: str, grid: str, rows: Sequence[CallRow | ClipRow]) -> str:
    failures = [f"- {_row_title(row)} has no result: {row.failure}" for row in rows if row.failure]
    return "\n" + "\n\n".join(filter(None, [title, grid, "\n".join(failures)]))


def _grid(header: list[str], rows: list[list[str]]) -> str:
    """The first column is set to the left, and the others to the right."""
    first, *rest = (max(3, *map(len, column)) for column in zip(header, *rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in rest)]
    lines = ([name.ljust(first), *map(str.rjust, cells, rest)] for name, *cells in [header, rule, *rows])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
