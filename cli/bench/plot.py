"""Draws clip PSNR against attention time, for Winnow's presets and the rivals, from the bench's JSON."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from .contenders import BASELINE, CONTENDERS, PRESET_NAMES
from .labels import DISTANCES, Box, Point, place
from .results import ClipRow, ClipTable
from .schedule import Steps
from .targets import is_judged

WIDTH, HEIGHT = 900, 580  # in the units of every length here
AREA = Box(72, 92, WIDTH - 28, HEIGHT - 62)
DRAWN_SCALE, SAVED_SCALE = 6, 2  # pixels to a unit: PIL does not smooth lines, so they are drawn large and shrunk
PAPER, INK, FAINT, GRID, OURS, RIVAL = "#ffffff", "#1c1e24", "#5f6570", "#e7e9ed", "#1560bd", "#b4530a"
TITLE_SIZE, LABEL_SIZE, SMALL_SIZE, MARKER_RADIUS = 20, 14, 13, 5


def redraw(saved_json: str | Path, path: str | Path, table: int | None = None) -> None:
    """Draw the plot from a file that holds the output of `winnow bench --clips --json`."""
    save_plot(json.loads(Path(saved_json).read_bytes()), path, table)


def save_plot(results: Mapping[str, Any], path: str | Path, table: int | None = None) -> None:
    """`table` is an index among the clip tables. The default is the one that targets are judged on, else the first."""
    tables = [ClipTable(**{**t, "rows": [ClipRow(**row) for row in t["rows"]]}) for t in results["clips"]]
    if not tables:
        raise ValueError("These results hold no clips to plot. Run the bench with --clips.")
    chosen = next(filter(is_judged, tables), tables[0]) if table is None else tables[table]
    canvas = _Canvas()
    _draw_heading(canvas, chosen, results["machine"])
    _draw_figures(canvas, chosen)
    canvas.save(path)


class _Canvas:
    def __init__(self) -> None:
        self._image = Image.new("RGB", (WIDTH * DRAWN_SCALE, HEIGHT * DRAWN_SCALE), PAPER)
        self._draw = ImageDraw.Draw(self._image)

    def line(self, start: Point, end: Point, colour: str, width: float = 1) -> None:
        self._draw.line(_pixels(*start, *end), colour, round(width * DRAWN_SCALE))

    def marker(self, at: Point, colour: str, square: bool) -> None:
        corners = _pixels(*(x - MARKER_RADIUS for x in at), *(x + MARKER_RADIUS for x in at))
        (self._draw.rectangle if square else self._draw.ellipse)(corners, colour)

    def text(self, at: Point, text: str, colour: str, size: int, anchor: str) -> None:
        x, y = _pixels(*at)
        self._draw.text((x, y), text, colour, ImageFont.load_default(size * DRAWN_SCALE), anchor)

    def upright_text(self, centre: Point, text: str, colour: str, size: int) -> None:
        """Reads from bottom to top."""
        length, height = _pixels(self.width_of(text, size) + size, 2 * size)
        strip = Image.new("RGB", (length, height), PAPER)
        font = ImageFont.load_default(size * DRAWN_SCALE)
        ImageDraw.Draw(strip).text((length / 2, height / 2), text, colour, font, "mm")
        x, y = _pixels(*centre)
        self._image.paste(strip.rotate(90, expand=True), (x - height // 2, y - length // 2))

    def width_of(self, text: str, size: int) -> float:
        return self._draw.textlength(text, ImageFont.load_default(size * DRAWN_SCALE)) / DRAWN_SCALE

    def save(self, path: str | Path) -> None:
        self._image.reduce(DRAWN_SCALE // SAVED_SCALE).save(path, "PNG")


def _pixels(*lengths: float) -> list[int]:
    return [round(length * DRAWN_SCALE) for length in lengths]


class _Axis:
    """Round ticks that cover the values from `low` to `high`, laid from `start` to `end` on the canvas."""

    def __init__(self, low: float, high: float, start: float, end: float) -> None:
        power = 10 ** math.floor(math.log10((high - low) / 8))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 8 >= high - low)
        self.ticks = [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
        self._start, self._end = start, end

    def at(self, value: float) -> float:
        return self._start + (self._end - self._start) * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


def _draw_heading(canvas: _Canvas, table: ClipTable, machine: Mapping[str, Any]) -> None:
    hardware = machine["device"] + (" as a GeForce proxy" if machine["proxy"] else "")
    hardware += "" if machine["kernels"] else " (torch twins: their times say nothing of the kernels)"
    clips = (
        f"Toy video model, a stand-in: {math.prod(table.grid):,} tokens, {Steps(table.steps, table.split)} steps "
        f"with {table.dense_steps} dense, mean of seeds 0-{table.seeds - 1}"
    )
    canvas.text((AREA.left, 32), "Clip quality against attention time: up and left is better", INK, TITLE_SIZE, "ls")
    canvas.text((AREA.left, 55), f"{hardware}, {table.dtype}", FAINT, SMALL_SIZE, "ls")
    canvas.text((AREA.left, 73), clips, FAINT, SMALL_SIZE, "ls")


def _draw_axes(canvas: _Canvas, times: Sequence[float], psnrs: Sequence[float]) -> tuple[_Axis, _Axis]:
    across = _Axis(0, 1.05 * max(times), AREA.left, AREA.right)
    up = _Axis(min(psnrs) - 1, max(psnrs) + 1, AREA.bottom, AREA.top)
    for tick in across.ticks:
        canvas.line((across.at(tick), AREA.top), (across.at(tick), AREA.bottom), GRID)
        canvas.text((across.at(tick), AREA.bottom + 15), f"{tick:g}", FAINT, SMALL_SIZE, "mm")
    for tick in up.ticks:
        canvas.line((AREA.left, up.at(tick)), (AREA.right, up.at(tick)), GRID)
        canvas.text((AREA.left - 8, up.at(tick)), f"{tick:g}", FAINT, SMALL_SIZE, "rm")
    canvas.line((AREA.left, AREA.top), (AREA.left, AREA.bottom), FAINT)
    canvas.line((AREA.left, AREA.bottom), (AREA.right, AREA.bottom), FAINT)
    middle = (AREA.left + AREA.right) / 2, (AREA.top + AREA.bottom) / 2
    canvas.text(
        (middle[0], HEIGHT - 22), "Attention time in one clip, dense steps included (ms)", INK, LABEL_SIZE, "mm"
    )
    canvas.upright_text((24, middle[1]), "PSNR against the dense clip (dB)", INK, LABEL_SIZE)
    return across, up


def _draw_figures(canvas: _Canvas, table: ClipTable) -> None:
    rows = {row.name: row for row in table.rows if row.early_limit is None}
    names = [name for name in (*PRESET_NAMES, *(n for n, c in CONTENDERS.items() if not c.ours)) if name in rows]
    times = {name: time for name in names if (time := rows[name].milliseconds) is not None}
    psnrs = {name: psnr for name in times if (psnr := rows[name].psnr) is not None}  # null for the dense clip itself
    if not psnrs:
        raise ValueError("No preset or rival has a PSNR, so there is nothing to plot. Add balanced to --only.")
    across, up = _draw_axes(canvas, list(times.values()), list(psnrs.values()))
    points = {name: (across.at(times[name]), up.at(psnr)) for name, psnr in psnrs.items()}
    labels = {name: f"{CONTENDERS[name].title}, {psnr:.1f} dB" for name, psnr in psnrs.items()}
    lines = list(pairwise(points[name] for name in PRESET_NAMES if name in points))
    for line in lines:
        canvas.line(*line, OURS, 2)
    if BASELINE in times:
        x = across.at(times[BASELINE])
        for y in range(int(AREA.top), int(AREA.bottom), 10):
            canvas.line((x, y), (x, y + 5), FAINT)
        lines.append(((x, AREA.top), (x, AREA.bottom)))
        points[BASELINE], labels[BASELINE] = (x, AREA.bottom - 18), f"{CONTENDERS[BASELINE].title}: the dense clip"

    sizes = [(canvas.width_of(labels[name], LABEL_SIZE), LABEL_SIZE + 2) for name in points]
    for (name, point), box in zip(points.items(), place(list(points.values()), sizes, lines, AREA), strict=True):
        colour = FAINT if name == BASELINE else OURS if name in PRESET_NAMES else RIVAL
        if math.dist(point, box.nearest(point)) > DISTANCES[0] + 1:
            canvas.line(point, box.nearest(point), colour, 0.5)
        if name != BASELINE:
            canvas.marker(point, colour, square=colour == RIVAL)
        canvas.text((box.left, (box.top + box.bottom) / 2), labels[name], colour, LABEL_SIZE, "lm")
