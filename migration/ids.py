"""Ids for new nodes and links."""

import re
from collections.abc import Iterable
from typing import Any

_WHOLE_NUMBER = re.compile(r"[0-9]{1,100}")


def next_id(taken: Iterable[Any]) -> int:
    """The number after the highest of `taken`, which may hold numbers as text, and ids that are no numbers."""
    return 1 + max((int(used) for used in map(str, taken) if _WHOLE_NUMBER.fullmatch(used)), default=0)
