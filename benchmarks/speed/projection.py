"""Projects a call's time onto GeForce cards from its hardware counters on a Hopper GPU. It needs Nsight Compute.

A GeForce multiprocessor has Hopper's scalar units but far slower tensor cores, at a rate that depends on the
instruction. So for each kernel, time = hypot(tensor time at the card's rates, the larger of its cycles here and its
memory traffic at the card's bandwidth). This knows nothing of the card's smaller shared memory or its L2.
"""

import argparse
import csv
import math
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator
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
FP16 = "sm__ops_path_tensor_src_fp16.sum"
RATES = {  # operations a clock on each multiprocessor, with 32-bit sums
    FP16: 512,
    "sm__ops_path_tensor_src_bf16_dst_fp32.sum": 512,
    "sm__ops_path_tensor_src_tf32_dst_fp32.sum": 256,
    "sm__ops_path_tensor_src_int8.sum": 2048,
}
# The counters cannot tell that these candidates sum their fp16 products in fp16, at twice the rate.
FP16_SUMS = ("sage",)
CYCLES, BYTES, NANOSECONDS = "sm__cycles_active.sum", "dram__bytes.sum", "gpu__time_duration.sum"
METRICS = (*RATES, CYCLES, BYTES, NANOSECONDS)
NCU = "ncu --profile-from-start off --clock-control none --cache-control none --csv --page raw --print-units base"
NOTE = "Projected ms, good to about a fifth. Proxy is the kernels' time on this GPU. Kernels are in projected 4090 ms."

add_arguments = count.add_arguments


def run(session: Session, args: argparse.Namespace) -> None:
    names = [candidate.name for candidate in args.only]
    if emulated := [name for name in names if name.startswith("fp8")]:
        raise ValueError(f"{emulated[0]} cannot be projected: Hopper emulates a GeForce card's FP8 products.")
    with session.table("projected", NOTE) as table, table.guard():
        for row, launches in counted(session, "count", "--input", *args.input, "--only", *names):
            fields = {key: value for key, value in row.items() if key not in (*CONTEXT, "calls")}
            table.add(**fields, **project(launches, row["calls"], row["name"] in FP16_SUMS) if launches else {})


def counted(session: Session, *command: str) -> Iterator[tuple[Row, list[Launch]]]:
    """Runs a command under Nsight Compute. Gives each of its rows with its launches, or with none if it failed."""
    session.cache.mkdir(parents=True, exist_ok=True)
    results, profile = session.cache / "counted.jsonl", session.cache / "counters.csv"
    for path in (results, profile):
        path.write_text("")
    ncu = [*NCU.split(), "--metrics", ",".join(METRICS), "--log-file", str(profile)]
    done = subprocess.run([*ncu, *session.command("--geforce", *command, results=results)], stdout=subprocess.DEVNULL)
    lines, rows = profile.read_text().splitlines(), read_rows(results)
    calls, failed = read_calls(lines), sum("failure" in row for row in rows)
    is_whole = bool(rows) and (done.returncode == 0 or failed > 0)
    for row in rows:
        if "failure" in row:
            yield row, []
        elif launches := next(calls, None):
            yield row, launches
        else:
            is_whole = False
    if not is_whole:
        raise RuntimeError(f"Some calls were not counted. {' '.join(x for x in lines if x.startswith('==ERROR'))}")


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


def project(launches: list[Launch], calls: int, fp16_sums: bool) -> Row:
    """The figures for one of the `calls` that made these launches."""
    rates = RATES | {FP16: 2 * RATES[FP16]} if fp16_sums else RATES
    by_card = {name: defaultdict[str, float](float) for name in CARDS}
    for kernel, counters in launches:
        for name, card in CARDS.items():
            cycles_a_second = card.multiprocessors * card.clock
            tensor = sum(counters[kind] / rate for kind, rate in rates.items()) / cycles_a_second
            rest = max(counters[CYCLES] / cycles_a_second, counters[BYTES] / card.bandwidth)
            by_card[name][kernel] += 1000 * math.hypot(tensor, rest) / calls
    return {
        "proxy": sum(launch.counters[NANOSECONDS] for launch in launches) / 1e6 / calls,
        **{name: sum(kernels.values()) for name, kernels in by_card.items()},
        "launches": round(len(launches) / calls),
        "kernels": by_card["4090"],
    }
