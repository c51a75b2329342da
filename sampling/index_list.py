"""Lists of steps or layers as people type them, such as `0-2, 7, -1`."""

import re
import textwrap
import unicodedata
from dataclasses import dataclass

_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212"  # what word processors and web pages make of a hyphen
_PUNCTUATION = str.maketrans(dict.fromkeys(_DASHES, "-") | dict.fromkeys(";\u3001[](){}\"'", ","))
# A dash with a space before it and none after is a minus sign: `0 -1` is two items, and `0 - 1` is one range.
_RANGE_SIGN = re.compile(r"(?<=[0-9])(?: ?(?:\.\.|to) ?| ?- )")
_ITEM = re.compile(r"(-?[0-9]{1,100})(?:-(-?[0-9]{1,100}))?")


@dataclass(frozen=True)
class IndexList:
    """A list of inclusive (first, last) ranges. Indices count from 0, and negative ones from the end."""

    ranges: tuple[tuple[int, int], ...] = ()

    @classmethod
    def parse(cls, text: str, name: str) -> "IndexList":
        """Read the text of the input called `name`, or raise ValueError naming it."""
        text = " ".join(unicodedata.normalize("NFKC", text).translate(_PUNCTUATION).split())
        items = _RANGE_SIGN.sub("-", text).replace(",", " ").split()
        return cls(tuple(_read_range(item, name) for item in items))

    @property
    def counts_from_end(self) -> bool:
        return any(last < 0 for _, last in self.ranges)

    def includes(self, index: int, count: int) -> bool:
        """Whether the list names `index`, among `count` things."""
        for first, last in self.ranges:
            if (first + count if first < 0 else first) <= index <= (last + count if last < 0 else last):
                return True
        return False

    def misses(self, count: int) -> bool:
        """Whether the list has items, and yet names none of `count` things."""
        return bool(self.ranges) and not any(self.includes(index, count) for index in range(count))

    def beyond(self, count: int) -> str:
        """The items that name none of `count` things, as they would be typed."""
        missed = (ends for ends in self.ranges if IndexList((ends,)).misses(count))
        return textwrap.shorten(", ".join("-".join(map(str, dict.fromkeys(ends))) for ends in missed), 40)


def _read_range(item: str, name: str) -> tuple[int, int]:
    match = _ITEM.fullmatch(item)
    if match is None:
        raise _bad_item(name, item, "is not a whole number or a range")
    first, last = int(match[1]), int(match[2] or match[1])
    # Negative indices come after the others, so `5--1` runs forwards and `-1-5` does not.
    if (first < 0, first) > (last < 0, last):
        raise _bad_item(name, item, f"runs backwards, unlike '{last}-{first}'")
    return first, last


def _bad_item(name: str, item: str, fault: str) -> ValueError:
    shown = textwrap.shorten(item, 40, placeholder="a very long item")
    return ValueError(f"{name}: {shown!r} {fault}. Write a list such as '0-2, 7, -1': 0 is the first, -1 the last.")
