"""Sets text for the report's picture. Pillow's own font has only Latin letters, and a title may be in any script."""

import contextlib
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from PIL import ImageFont

SIZE = 18
# Pillow looks for these among the system's fonts.
SYSTEM_FONTS = (
    *("segoeui.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf", "Nirmala.ttc", "LeelawUI.ttf", "seguisym.ttf"),  # Windows
    "Arial Unicode.ttf",  # macOS
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "wqy-zenhei.ttc", "FreeSerif.ttf"),  # Linux
)
NO_CHARACTER = "\uffff"  # every font draws its box for this

Font = Any
Line = list[tuple[float, str, Font]]  # each piece's left edge, text and font


@functools.cache
def default_font() -> Font:
    return ImageFont.load_default(SIZE)


def typeset(text: str, width: int) -> list[Line]:
    """Breaks the text into lines. What no font here can draw is left out."""
    lines: list[Line] = [[]]
    left = 0.0
    for run, font in _runs(text):
        for word in re.findall(r"\S{1,40}\s*|\s+", run):
            if left and left + font.getlength(word.rstrip()) > width:
                lines.append([])
                left = 0.0
            line = lines[-1]
            # Words of one font stay one piece, which a script that is written from right to left needs.
            start, before, _ = line.pop() if line and line[-1][2] is font else (left, "", font)
            line.append((start, before + word, font))
            left += font.getlength(word)
    return lines


def _runs(text: str) -> Iterator[tuple[str, Font]]:
    """A space takes the font of what comes before it."""
    pieces = [(piece, _font_for(piece[0])) for piece in re.findall(r"\S\s*", unicodedata.normalize("NFC", text))]
    for font, run in itertools.groupby(pieces, key=lambda piece: piece[1]):
        if font is not None:
            yield "".join(piece for piece, _ in run), font


@functools.lru_cache(maxsize=4096)
def _font_for(character: str) -> Font | None:
    script = unicodedata.name(character, "").partition(" ")[0].title()
    others = map(_system_font, (*SYSTEM_FONTS, f"NotoSans{script}-Regular.ttf"))
    for font in itertools.chain([default_font()], others):
        if font is not None and bytes(font.getmask(character)) != bytes(font.getmask(NO_CHARACTER)):
            return font
    return None


@functools.cache
def _system_font(name: str) -> Font | None:
    with contextlib.suppress(OSError):
        return ImageFont.truetype(name, SIZE)
    return None
