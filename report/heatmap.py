"""A pass's two heat maps, by step and layer, and a picture of a whole report."""

from collections.abc import Callable
from typing import NamedTuple

import numpy
from PIL import Image, ImageDraw

from . import lettering, passes
from .passes import PassReport
from .summary import Report

Colour = tuple[int, int, int]

DRAWN_PASSES = 8  # the latest
PALE, BLUE, TEAL = (222, 235, 244), (38, 98, 178), (36, 150, 140)
OVER_LIMIT, DENSE = (245, 158, 11), (128, 128, 134)

WIDTH, MARGIN, LINE = 1040, 24, 24  # pixels
PLOT_SIZE = 470, 240
BACKGROUND, INK, FAINT = (24, 24, 28), (235, 235, 235), (170, 170, 178)


class HeatMap(NamedTuple):
    title: str
    image: Image.Image  # RGBA, with a pixel for each step and layer; clear where no attention ran
    legend: dict[str, tuple[Colour, Colour]]  # the ends of each range


def heat_maps(one: PassReport) -> list[HeatMap]:
    """None for a pass that skipped nothing. The scales are fixed, so that passes and runs can be compared."""
    if not (one.cells[..., 0] >= 0).any():
        return []
    limit, dense = one.error_limit, {"nothing skipped": (DENSE, DENSE)}

    def error_colour(density: float, error: float) -> Colour:
        return blend(PALE, TEAL, error / limit) if error <= limit else OVER_LIMIT

    errors = {f"0 to {limit:g}: fine": (PALE, TEAL), "higher": (OVER_LIMIT, OVER_LIMIT)}
    densities = _image(one, lambda density, error: blend(PALE, BLUE, density**0.5))  # most densities are low
    return [
        HeatMap("Attention computed", densities, {"0 to 100%": (PALE, BLUE)} | dense),
        HeatMap("Largest error", _image(one, error_colour), errors | dense),
    ]


def blend(start: Colour, end: Colour, share: float) -> Colour:
    red, green, blue = (round(a + share * (b - a)) for a, b in zip(start, end, strict=True))
    return red, green, blue


def draw_report(report: Report, totals: bool = True) -> Image.Image:
    """Turn `totals` off for passes that are alternatives, not parts of one render."""
    strips = [_paragraph(answer.text, INK) for answer in report.answers if totals]
    for one in report.passes[-DRAWN_PASSES:]:
        strips.append(_paragraph(f"{one.title}: {one.summary}", FAINT))
        if maps := heat_maps(one):
            strips.append(_plots(maps))
    sheet, _ = _canvas(MARGIN + sum(strip.height for strip in strips))
    top = 0
    for strip in strips:
        sheet.paste(strip, (0, top))
        top += strip.height
    return sheet


def _image(one: PassReport, colour_of: Callable[[float, float], Colour]) -> Image.Image:
    layers, steps, _ = one.cells.shape
    image = Image.new("RGBA", (steps, layers))
    for layer, step in numpy.ndindex(layers, steps):
        density, error = one.cells[layer, step].tolist()
        if density != passes.NOT_RUN:
            image.putpixel((step, layer), DENSE if density == passes.DENSE else colour_of(density, error))
    return image


def _canvas(height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (WIDTH, height), BACKGROUND)
    draw = ImageDraw.Draw(image)
    draw.font = lettering.default_font()
    return image, draw


def _paragraph(text: str, colour: Colour) -> Image.Image:
    lines = lettering.typeset(text, WIDTH - 2 * MARGIN)
    image, draw = _canvas(LINE // 2 + LINE * len(lines))
    for row, line in enumerate(lines):
        for left, words, font in line:
            draw.text((MARGIN + left, (row + 1.25) * LINE), words, colour, font, anchor="ls")
    return image


def _plots(maps: list[HeatMap]) -> Image.Image:
    image, draw = _canvas(PLOT_SIZE[1] + 4 * LINE)
    for column, (title, pixels, legend) in enumerate(maps):
        left, top = MARGIN + column * WIDTH // 2, 3 * LINE // 2
        draw.text((left, top - LINE), title, INK)
        plot = pixels.resize(PLOT_SIZE, Image.Resampling.NEAREST)
        image.paste(plot, (left, top), plot)
        top += plot.height + 4
        draw.text((left, top), f"Steps 0 to {pixels.width - 1} across, layers 0 to {pixels.height - 1} down", FAINT)
        for label, ends in legend.items():
            for x in range(LINE):
                draw.line((left + x, top + LINE + 4, left + x, top + 2 * LINE - 6), blend(*ends, x / LINE))
            draw.text((left + LINE + 6, top + LINE), label, FAINT)
            left += 2 * LINE + round(draw.textlength(label))
    return image
