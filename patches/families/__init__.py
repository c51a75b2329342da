"""Which of a model's attention calls may be sparse, and where their text, audio and references lie."""

from torch import nn

from . import unknown
from .tokens import Family

UNKNOWN = Family(None, unknown.read)


def family_of(model: nn.Module) -> Family:
    return UNKNOWN
