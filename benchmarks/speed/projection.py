"""Projects a call's time onto GeForce cards from its hardware counters on a Hopper GPU. It needs Nsight Compute.

A GeForce multiprocessor has Hopper's scalar units but far slower tensor cores, at a rate that depends on the
instruction. So for each kernel, time = hypot(tensor time at the card's rates, the larger of its cycles here and its
memory traffic at the card's bandwidth). This knows nothing of the card's smaller shared memory or its L2.
"""

import argparse
import csv
import itertools
import math
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ..session import CONTEXT, Row, Session, read_rows
from . import count
from .calls import kernel_name


class Card(NamedTuple):
    multiprocessors: int
    clock: float  # boost, in Hz
    bandwidth: float  # bytes a second


class Launch(NamedTuple):
    name: str
    counters: dict[str, float]


CARDS = {"3090": Card(82, 1.695e9, 936e9), "4090": Card(128, 2.52e9, 1008e9), "5090": Card(170, 2.41e9, 1792e9)}
# The cycles for which Hopper's tensor cores are busy with 16-bit or TF32 products, and with INT8 ones. Unlike counts of
# operations, they need no replay. One mma.sync takes 6 here, and on a GeForce card 8 with float32 sums and 4 in INT8.
FLOAT, INT8 = "sm__pipe_tensor_op_hmma_cycles_active.sum", "sm__pipe_tensor_op_imma_cycles_active.sum"
FLOAT_COST, INT8_COST = 8 / 6, 4 / 6
# The counters cannot tell how a kernel sums its products. Beside an INT8 Q.K, these sum P.V in float16, at twice the
# rate: our main loop, our pass of the means, and SageAttention's loop.
FLOAT16_SUMS = ("_attend", "_mark", "_attn_fwd")
CYCLES, BYTES, NANOSECONDS = "sm__cycles_active.sum", "dram__bytes.sum", "gpu__time_duration.sum"
METRICS = (FLOAT, INT8, CYCLES, BYTES, NANOSECONDS)
NCU = "ncu --profile-from-start off --clock-control none --cache-control none --csv --page raw --print-units base"
NOTE = (
    "Projected ms, good to about a fifth. A sparse method's is the mean of a run's first four calls. "
    "first, later and the kernels are for the 4090."
)

add_arguments = count.add_arguments


def run(session: Session, args: argparse.Namespace) -> None:
    names = [candidate.name for candidate in args.only]
    if emulated := [name for name in names if name.startswith("fp8")]:
        raise ValueError(f"{emulated[0]} cannot be projected: Hopper emulates a GeForce card's FP8 products.")
    for source in args.input:  # Nsight Compute prints nothing until its process ends, so each input has its own.
        with session.table("projected", NOTE) as table, table.guard(input=source):
            for row in projected_rows(counted(session, "count", "--input", source, "--only", *names)):
                table.add(**row)


def counted(session: Session, *command: str) -> Iterator[tuple[Row, list[list[Launch]]]]:
    """Runs a command under Nsight Compute. Gives each of its rows, with the launches of each call that it counted."""
    with TemporaryDirectory() as folder:
        results, profile = Path(folder, "counted.jsonl"), Path(folder, "counters.csv")
        ncu = [*NCU.split(), "--metrics", ",".join(METRICS), "--log-file", str(profile)]
        child = session.command("--geforce", *command, results=results)
        status = subprocess.call([*ncu, *child], stdout=subprocess.DEVNULL)
        lines, rows = profile.read_text().splitlines(), read_rows(results)
    calls, errors = read_calls(lines), " ".join(line for line in lines if line.startswith("==ERROR"))
    for row in rows:
        due = 0 if "failure" in row else row.get("counted", 1)
        if len(found := list(itertools.islice(calls, due))) < due:
            raise RuntimeError(f"Some calls were not counted. {errors}")
        yield row, found
    if status and not any("failure" in row for row in rows):
        raise RuntimeError(f"Counting stopped early. {errors}")


def projected_rows(counted: Iterable[tuple[Row, list[list[Launch]]]]) -> Iterator[Row]:
    """A row of figures for each row of the `count` command."""
    for row, found in counted:
        fields = {key: value for key, value in row.items() if key not in (*CONTEXT, "period", "counted")}
        if "failure" in row:
            yield fields
            continue
        first, later = ([(launch, 1.0) for launch in found[index]] for index in (0, -1))
        share = 1 / row["period"]
        mean = [(launch, share) for launch, _ in first] + [(launch, 1 - share) for launch, _ in later]
        parts = {card: (mean, card) for card in CARDS} | {"first": (first, "4090"), "later": (later, "4090")}
        totals = {column: math.fsum(milliseconds(*part).values()) for column, part in parts.items()}
        yield fields | totals | {"launches": len(later), "kernels": milliseconds(mean, "4090")}


def read_calls(profile: Iterable[str]) -> Iterator[list[Launch]]:
    """The launches of each counted call, from Nsight Compute's CSV. Its first row holds units."""
    launches: list[Launch] = []
    for row in list(csv.DictReader(line for line in profile if line.startswith('"')))[1:]:
        if count.MARK in row["Kernel Name"]:
            yield launches
            launches = []
        else:
            counters = {name: float(row[name].replace(",", "")) for name in METRICS}
            launches.append(Launch(kernel_name(row["Kernel Name"]), counters))


def project(launches: Sequence[Launch]) -> dict[str, float]:
    """The time of these launches on each card, and as `proxy` their measured time on this GPU."""
    times = {card: sum(milliseconds(((launch, 1) for launch in launches), card).values()) for card in CARDS}
    return {"proxy": sum(launch.counters[NANOSECONDS] for launch in launches) / 1e6} | times


def milliseconds(weighted: Iterable[tuple[Launch, float]], card: str) -> dict[str, float]:
    """Each kernel's time on this card, as the weighted sum over its launches."""
    (multiprocessors, clock, bandwidth), by_kernel = CARDS[card], defaultdict[str, float](float)
    for (kernel, counters), weight in weighted:
        rate = 2 if kernel in FLOAT16_SUMS and counters[INT8] else 1
        tensor = (counters[FLOAT] * FLOAT_COST / rate + counters[INT8] * INT8_COST) / (multiprocessors * clock)
        rest = max(counters[CYCLES] / (multiprocessors * clock), counters[BYTES] / bandwidth)
        by_kernel[kernel] += weight * 1000 * math.hypot(tensor, rest)
    return by_kernel
