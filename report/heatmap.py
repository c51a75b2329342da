"""Draws a report: for each pass its words, then density and error by layer and step."""

import math
import textwrap

from PIL import Image, ImageDraw, ImageFont

from .passes import NO_PASSES, PassReport, Report

Colour = tuple[int, int, int]

WIDTH, MARGIN, LINE, COLUMNS = 1040, 20, 21, 128  # pixels, but for the characters in a line of text
PLOT_WIDTH, PLOT_HEIGHT, PANEL_HEIGHT = 370, 240, 330
DRAWN_PASSES = 8  # the latest
BACKGROUND, INK, FAINT, ALERT, DENSE = (24, 24, 28), (235, 235, 235), (170, 170, 178), (255, 184, 92), (84, 84, 92)
VIRIDIS = ((68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37))
CEILINGS = (0.01, 0.02, 0.04, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0, 1.4, 2.0)
PANELS = {"Density: the share of blocks computed": "density", "Audited error of the worst head": "error"}


def draw_report(report: Report) -> Image.Image:
    passes = report.numbered[-DRAWN_PASSES:]
    cells = [cell for _, one in passes for cell in one.cells.values() if cell is not None]
    # One scale for all passes, so that a colour means the same in each.
    ceilings = {figure: _ceiling([getattr(cell, figure) for cell in cells]) for figure in PANELS.values()}
    strips = []
    for number, one in passes:
        lines = [*((line, ALERT) for line in one.warnings), *((line, FAINT) for line in one.lines)]
        strips.append(_words([(one.title(number), INK), *lines]))
        if any(one.cells.values()):
            strips.append(_plots(one, ceilings))
    strips = strips or [_words([(NO_PASSES, ALERT)])]
    sheet = Image.new("RGB", (WIDTH, MARGIN + sum(strip.height for strip in strips)), BACKGROUND)
    top = 0
    for strip in strips:
        sheet.paste(strip, (0, top))
        top += strip.height
    return sheet


def colour_of(value: float, ceiling: float) -> Colour:
    """What is beyond the scale, or not a number, gets the colour of its ceiling."""
    position = (max(0.0, value / ceiling) if value < ceiling else 1.0) * (len(VIRIDIS) - 1)
    index = min(int(position), len(VIRIDIS) - 2)
    red, green, blue = (
        round(low + (position - index) * (high - low)) for low, high in zip(*VIRIDIS[index : index + 2], strict=True)
    )
    return red, green, blue


def _ceiling(values: list[float]) -> float:
    highest = max(filter(math.isfinite, values), default=0)
    return next((ceiling for ceiling in CEILINGS if highest <= ceiling * 1.0001), CEILINGS[-1])


def _canvas(height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (WIDTH, height), BACKGROUND)
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(15)
    return image, draw


def _words(paragraphs: list[tuple[str, Colour]]) -> Image.Image:
    lines = [(line, colour) for text, colour in paragraphs for line in textwrap.wrap(text, COLUMNS)]
    image, draw = _canvas(MARGIN + LINE * len(lines))
    for row, (line, colour) in enumerate(lines):
        draw.text((MARGIN, MARGIN + row * LINE), line, colour)
    return image


def _plots(one: PassReport, ceilings: dict[str, float]) -> Image.Image:
    image, draw = _canvas(PANEL_HEIGHT)
    for column, (title, figure) in enumerate(PANELS.items()):
        values = {spot: getattr(cell, figure) for spot, cell in one.cells.items() if cell is not None}
        ceiling = ceilings[figure]
        left, top = MARGIN + 44 + column * (WIDTH - MARGIN) // 2, 44
        draw.text((left + PLOT_WIDTH // 2, top - 10), title, INK, anchor="ms")
        grid = Image.new("RGB", (one.steps, one.layers), BACKGROUND)
        for spot in one.cells:
            grid.putpixel(spot, colour_of(values[spot], ceiling) if spot in values else DENSE)
        image.paste(grid.resize((PLOT_WIDTH, PLOT_HEIGHT), Image.Resampling.NEAREST), (left, top))
        _axes(draw, left, top, one)
        _scale(draw, left + PLOT_WIDTH + 12, top, ceiling)
    return image


def _axes(draw: ImageDraw.ImageDraw, left: int, top: int, one: PassReport) -> None:
    bottom = top + PLOT_HEIGHT
    draw.rectangle((left - 1, top - 1, left + PLOT_WIDTH, bottom), outline=FAINT)
    for step in _ticks(one.steps):
        x = left + (step + 0.5) * PLOT_WIDTH / one.steps
        draw.line((x, bottom, x, bottom + 4), FAINT)
        draw.text((x, bottom + 8), str(step), FAINT, anchor="mt")
    for layer in _ticks(one.layers):
        y = top + (layer + 0.5) * PLOT_HEIGHT / one.layers
        draw.line((left - 5, y, left - 1, y), FAINT)
        draw.text((left - 8, y), str(layer), FAINT, anchor="rm")
    draw.text((left + PLOT_WIDTH // 2, bottom + 26), "step", INK, anchor="mt")
    draw.text((left - 8, top - 10), "layer", INK, anchor="rs")


def _ticks(count: int) -> range:
    """At most ten, a round number apart."""
    gaps = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
    return range(0, count, next(gap for gap in gaps if count <= 10 * gap))


def _scale(draw: ImageDraw.ImageDraw, left: int, top: int, ceiling: float) -> None:
    height, right = PLOT_HEIGHT - 40, left + 14
    for row in range(height + 1):
        draw.line((left, top + row, right, top + row), colour_of(height - row, height))
    for share in (0, 0.5, 1):
        draw.text((right + 5, top + (1 - share) * height), f"{share * ceiling:g}", FAINT, anchor="lm")
    draw.rectangle((left, top + PLOT_HEIGHT - 14, right, top + PLOT_HEIGHT), DENSE)
    draw.text((right + 5, top + PLOT_HEIGHT - 7), "dense", FAINT, anchor="lm")
