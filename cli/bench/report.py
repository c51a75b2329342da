"""The results as Markdown tables, or as JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import metadata

import torch

from ...kernels.spec.spans import total
from . import library
from .contenders import BASELINE, CONTENDERS, DEFAULT_PRESET, PRESET_NAMES
from .inputs import LONG, REFERENCE
from .kept_plan import CALLS_PER_PLAN
from .results import (
    CallRow,
    CallTable,
    CaptureTable,
    ClipRow,
    ClipTable,
    Failure,
    FirstRunTable,
    LibraryTable,
    OverheadTable,
    PlanMemoryTable,
    Row,
    StageTable,
    Table,
    WanRow,
    WanTable,
)
from .schedule import Steps
from .targets import Verdict

PACKAGES = ("triton", "triton-windows", "comfy-kitchen", "sageattention")
GUARDED = (*PRESET_NAMES, "balanced-replan")
TITLES = {name: contender.title for name, contender in CONTENDERS.items()} | library.TITLES
WAN_TITLES = {BASELINE: "Unpatched", "clustered": "Winnow clustered 10%"}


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
        "plans": [asdict(table) for table in tables if isinstance(table, PlanMemoryTable)],
        "first_runs": [asdict(table) for table in tables if isinstance(table, FirstRunTable)],
        "stages": [asdict(table) for table in tables if isinstance(table, StageTable)],
        "wan": [asdict(table) for table in tables if isinstance(table, WanTable)],
        "failures": [asdict(table) for table in tables if isinstance(table, Failure)],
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
    if isinstance(table, Failure):
        return f"\nThe part {table.part} stopped: {table.reason}"
    if isinstance(table, PlanMemoryTable):
        return _plan_memory_text(table)
    if isinstance(table, FirstRunTable):
        return _first_run_text(table)
    if isinstance(table, StageTable):
        return _stages_text(table)
    if isinstance(table, WanTable):
        return _wan_text(table)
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
    rows, missing = [], dict[str, list[str]]()
    for v in verdicts:
        result = "not measured" if v.value is None else "met" if v.met else "not met"
        rows.append([f"{v.code} {v.title}", v.dtype, _cell(v.value, ".4g"), f"{v.relation} {v.bound:g}", result])
        if v.reason is not None:
            missing.setdefault(v.reason, []).append(v.code)
    grid = _grid(["Target", "dtype", "Measured", "Goal", "Result"], rows)
    reasons = [f"- Not measured in {', '.join(dict.fromkeys(codes))}: {why}" for why, codes in missing.items()]
    return _section("Targets, set for an H100 or H200", "\n\n".join(filter(None, [grid, "\n".join(reasons)])), [])


def _calls_text(table: CallTable) -> str:
    gaussian = table.input not in (REFERENCE, LONG)
    kind = "Gaussian" if gaussian else "activations of the toy video model, a stand-in"
    title = f"{table.input} ({kind}): {'x'.join(map(str, table.shape))}, {table.dtype}{', GeForce proxy' * table.proxy}"
    grid = _calls_grid(table.rows, speeds=table.input != LONG)
    if gaussian and any(row.name in GUARDED for row in table.rows):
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


def _calls_grid(rows: Sequence[CallRow], speeds: bool = True) -> str:
    """Speeds are over that of the first row, which is PyTorch's."""
    baseline, lines = rows[0].milliseconds if speeds else None, []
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


def _plan_memory_text(table: PlanMemoryTable) -> str:
    title = f"Kept plans: {table.plans} for {table.heads} heads of {table.tokens:,} tokens, offered to the node's store"
    rows = [["In all", f"{table.kept_megabytes:.0f}"], ["In VRAM, at the peak", f"{table.device_megabytes:.0f}"]]
    return _section(title, _grid(["Kept", "MB"], rows), [])


def _first_run_text(table: FirstRunTable) -> str:
    shape = "x".join(map(str, table.shape))
    title = (
        f"{TITLES[DEFAULT_PRESET]} with its plan, in a new process with an empty Triton cache: {shape}, {table.dtype}"
    )
    rows = [
        ["The first", f"{table.first_seconds:.2f}", str(table.kernels)],
        ["A later one", f"{table.later_seconds:.2f}", ""],
    ]
    rows += [[f"Then {length.tokens:,} tokens", "", str(length.compiled)] for length in table.lengths]
    return _section(title, _grid(["Call", "Seconds", "Kernels compiled"], rows), [])


def _stages_text(table: StageTable) -> str:
    shape = "x".join(map(str, table.shape))
    title = (
        f"The GPU's own kernel times on the reference input: {shape}, {table.dtype}{', GeForce proxy' * table.proxy}"
    )
    stages = [[row.name, f"{row.milliseconds:.3f}", f"{row.share:.1%}"] for row in table.stages]
    loops = [
        [_row_title(row), f"{row.milliseconds:.3f}", f"{row.density:.1%}", f"{row.teraflops:.0f}"]
        for row in table.loops
        if not row.failure
    ]
    if table.product_teraflops is not None:
        loops.append(["A plain bf16 matrix product", "", "", f"{table.product_teraflops:.0f}"])
    grids = [_grid([f"Stage of {TITLES[DEFAULT_PRESET]}", "ms", "Share"], stages)] if stages else []
    grids.append(_grid(["Main loop", "ms", "Blocks walked", "TFLOP/s"], loops))
    return _section(title, "\n\n".join(grids), table.loops)


def _wan_text(table: WanTable) -> str:
    title = (
        f"Wan 2.1 {table.size} in ComfyUI: {table.parameters:,} parameters, {table.layers} layers, {table.tokens:,} "
        f"tokens, {table.dtype}, CFG 1; {table.steps} steps timed after one to warm up"
    )
    plain, rows = table.rows[0].seconds_per_step, []
    for row in table.rows:
        if (seconds := row.seconds_per_step) is not None:
            figures = [f"{seconds:.3f}", f"{plain / seconds:.2f}x" if plain else ""]
            figures += [_cell(row.cpu_seconds_per_step, ".3f"), _cell(row.peak_gigabytes, ".2f")]
            proof = [str(row.sparse_calls), str(row.timed_plans), _cell(row.density, ".1%")]
            rows.append([_row_title(row), *figures, *proof])
    header = ["Attention", "Seconds a step", "Speed", "Until the last launch", "Peak VRAM, GB"]
    header += ["Sparse calls", "Plans timed", "Blocks walked"]
    note = (
        "The weights are random, so this shows speed, not quality. VRAM is what PyTorch allocated, with the weights. "
        "The time until a step's last launch is the most that the CPU can have taken: a full queue delays it too. "
        f"The {table.steps + 1} steps hold {table.layers * (table.steps + 1)} self-attention calls."
    )
    return _section(title, f"{_grid(header, rows)}\n\n{note}", table.rows)


def _cell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _decibels(values: Sequence[float]) -> str:
    return " ".join("same" if value == math.inf else f"{value:.1f}" for value in values)


def _row_title(row: Row) -> str:
    if isinstance(row, WanRow):
        return (TITLES | WAN_TITLES)[row.name]
    if isinstance(row, ClipRow) and row.early_limit is not None:
        return f"{TITLES[row.name]}, limit {row.early_limit:g} in place of dense steps"
    return TITLES[row.name]


def _section(title: str, grid: str, rows: Sequence[Row]) -> str:
    failures = [f"- {_row_title(row)} has no result: {row.failure}" for row in rows if row.failure]
    return "\n" + "\n\n".join(filter(None, [title, grid, "\n".join(failures)]))


def _grid(header: list[str], rows: list[list[str]]) -> str:
    """The first column is set to the left, and the others to the right."""
    first, *rest = (max(3, *map(len, column)) for column in zip(header, *rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in rest)]
    lines = ([name.ljust(first), *map(str.rjust, cells, rest)] for name, *cells in [header, rule, *rows])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
