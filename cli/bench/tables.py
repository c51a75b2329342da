"""The results as Markdown tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

import torch

from .candidates import CALLS_PER_PLAN, CANDIDATES, QUALITIES
from .captures import CaptureTable
from .inputs import REFERENCE, InputTable
from .measure import Row

PACKAGES = ("triton", "triton-windows", "comfy-kitchen", "sageattention")


@dataclass(frozen=True)
class Machine:
    device: str
    versions: dict[str, str]
    kernels: bool  # False means that the PyTorch reference ran in their place


def describe_machine(device: torch.device) -> Machine:
    versions = {"torch": str(torch.__version__)}
    for package in PACKAGES:
        if found := next(iter(metadata.distributions(name=package)), None):
            versions[package] = found.version
    on_gpu = device.type == "cuda"
    return Machine(torch.cuda.get_device_name() if on_gpu else "CPU", versions, on_gpu)


def machine_text(machine: Machine) -> str:
    lines = [f"{machine.device}; {', '.join(f'{name} {version}' for name, version in machine.versions.items())}"]
    if not machine.kernels:
        lines += [
            "No GPU: Winnow's PyTorch reference stands in for its kernels. It shows their error, not their speed."
        ]
    lines += ["Error is relative to float32 attention. Detail error counts only what varies, as Winnow Report does."]
    lines += ["Memory is the peak beyond inputs and output, in sizes of q."]
    lines += [f"The presets make one plan for {CALLS_PER_PLAN} calls, and their time and memory include it."]
    return "\n".join(lines)


def input_text(table: InputTable) -> str:
    gaussian = table.input != REFERENCE
    kind = "Gaussian" if gaussian else "activations of the toy video model, a stand-in"
    title = "; ".join(filter(None, [f"{table.input} ({kind}): {table.shape}, {table.dtype}", table.note]))
    notes = []
    if gaussian and any(row.name.startswith(QUALITIES) for row in table.rows):
        notes += ["Gaussian input has no structure, so the presets' guard raises their density, as far as dense."]
    return _section(title, table.rows, notes)


def capture_text(table: CaptureTable) -> str:
    _, q_len, heads, _ = table.shape
    facts = [table.model] if table.model else []
    facts += [f"{name} {index}" for name, index in (("layer", table.layer), ("step", table.step)) if index is not None]
    facts += [str(table.shape), table.dtype]
    facts += [f"{table.kv_len} keys"] if table.kv_len != q_len else []
    facts += [f"{heads // table.kv_heads} heads to a k/v head"] if table.kv_heads != heads else []
    facts += ["masked"] if table.masked else []
    facts += [] if table.scale is None else [f"scale {table.scale:g}"]
    facts += [f"{sum(stop - start for start, stop in table.protected)} protected tokens"] if table.protected else []
    return _section(f"{table.path}: {', '.join(facts)}", table.rows, table.notes)


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned to the left, and the others to the right."""
    first, *rest = (max(3, *map(len, column)) for column in zip(header, *rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in rest)]
    lines = ([name.ljust(first), *map(str.rjust, cells, rest)] for name, *cells in [header, rule, *rows])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _section(title: str, rows: Sequence[Row], notes: Sequence[str]) -> str:
    """Speeds are relative to the first row, which is PyTorch's."""
    pytorch, lines, failures = rows[0].milliseconds, [], []
    for row in rows:
        name = CANDIDATES[row.name].title
        if row.milliseconds is None:
            failures.append(f"- {name} has no result: {row.failure}")
            continue
        speed = "" if pytorch is None else f"{pytorch / row.milliseconds:.2f}x"
        memory = "" if row.extra_memory is None else f"{row.extra_memory:.2f}"
        lines.append([name, f"{row.milliseconds:.3f}", speed, f"{row.error:.4f}", f"{row.detail_error:.4f}", memory])
    table = markdown_table(["Attention", "ms", "Speed", "Error", "Detail error", "Memory"], lines)
    return "\n" + "\n\n".join(filter(None, [title, table, "\n".join(notes), "\n".join(failures)]))
