"""One question about a render and its answer, as the nodes, the sidebar and plain text all show it."""

from dataclasses import dataclass
from typing import Literal

Tone = Literal["good", "plain", "warning"]


@dataclass(frozen=True)
class Answer:
    label: str  # the question in a word or two, such as "Speed"
    headline: str  # may be empty
    sentences: tuple[str, ...] = ()
    tone: Tone = "plain"
    command: str | None = None  # one to copy into a terminal

    @property
    def text(self) -> str:
        parts = [f"{self.label}:", self.headline and f"{self.headline}.", *self.sentences, self.command]
        return " ".join(filter(None, parts))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
