"""Prints a file of results again, also one from an interrupted run, and plots quality against time."""

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path

from ..cli.bench.candidates import QUALITIES
from .session import CONTEXT, Row, Session, read_rows, table_text
from .targets import TARGETS, judge, projected

TIMED_AS = {"spark-20": "kitchen-top20"}  # as if its ordering were free


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, help="what --json wrote. Where rows repeat, the last counts")
    parser.add_argument(
        "--plot", type=Path, metavar="PNG", help="needs the results of clips and project, and matplotlib"
    )


def run(session: Session, args: argparse.Namespace) -> None:
    rows = [row for file in args.files for row in read_rows(file) if row["table"] != "targets"]
    if not rows:
        raise ValueError("These files hold no results.")
    tables: dict[tuple[object, ...], list[Row]] = {}
    for row in rows:
        tables.setdefault(tuple(row[key] for key in CONTEXT), []).append(row)
    context = {"table": "targets", "device": " and ".join(sorted({row["device"] for row in rows})), "geforce": False}
    judged = [context | row for row in judge(TARGETS, rows) if row["figure"] is not None]
    print("\n\n".join(table_text(table) for table in (*tables.values(), judged) if table))
    if args.plot:
        plot(rows, args.plot)


def plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    points = dict[str, dict[str, tuple[float, float]]]()
    clips = [row for row in rows if row["table"] == "clips" and "psnr" in row]
    for row in sorted(clips, key=lambda row: row["geforce"]):  # The GeForce path's clips replace Hopper's.
        with contextlib.suppress(KeyError):
            name: str = row["name"]
            points.setdefault(row["job"], {})[name] = projected(TIMED_AS.get(name, name)).read(rows), row["psnr"]
    if not points:
        raise ValueError(
            "No attention has both a clip and a projected time. Run clips and project with the same --json."
        )
    figure = Figure(figsize=(1 + 2.8 * len(points), 3.4), layout="constrained")
    for axes, (job, named) in zip(figure.subplots(1, len(points), squeeze=False)[0], points.items(), strict=True):
        presets = [named[name] for name in QUALITIES if name in named]
        axes.plot([ms for ms, _ in presets], [psnr for _, psnr in presets], color="C0")
        for name, point in named.items():
            axes.scatter(*point, color="C0" if name in (*QUALITIES, "auto", "sla") else "C1")
            axes.annotate(name, point, xytext=(5, -10), textcoords="offset points", fontsize=9)
        axes.set_title(job)
        axes.margins(y=0.15)
        axes.set_xlim(0, 1.35 * max(ms for ms, _ in named.values()))
    figure.supxlabel(
        "A call on an RTX 4090, projected, in ms. spark-20 is without the time of its ordering", fontsize=10
    )
    figure.supylabel("Clip PSNR, dB", fontsize=10)
    figure.savefig(path, dpi=110)
