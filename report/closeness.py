"""The words for how close a clip is to the one made without Winnow. docs/nodes.md has the measurements."""

import math
from typing import NamedTuple

from .answer import Tone


class Grade(NamedTuple):
    words: str
    meaning: str
    tone: Tone
    min_psnr: float  # of the clip, in dB
    max_error: float  # the mean audited error up to which the worst of the measured jobs reaches that PSNR


GRADES = (
    Grade("Nearly identical", "Hard to tell apart, even side by side.", "good", 40, 0.035),
    Grade("Very close", "The same picture, with slight changes in fine texture.", "good", 33, 0.07),
    Grade("Close", "The same scene, with changes in small details.", "plain", 26, 0.15),
    Grade("Visibly different", "Details, and perhaps shapes or motion, change.", "warning", -math.inf, math.inf),
)


def grade_of_psnr(psnr: float) -> Grade:
    return next((grade for grade in GRADES if psnr >= grade.min_psnr), GRADES[-1])


def grade_of_error(error: float) -> Grade:
    """An error that is not a number gets the last grade."""
    return next((grade for grade in GRADES if error <= grade.max_error), GRADES[-1])
