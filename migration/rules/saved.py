"""An old node's values by name, checked as a rule reads them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..text import one_line, plain

T = TypeVar("T")


class Unconvertible(Exception):
    """Why a node is left as it is."""


@dataclass(frozen=True)
class Linked:
    """The link to the old input `name` means the same on the new node. `value` is None if it is unknown."""

    name: str
    value: Any = field(compare=False)


@dataclass(frozen=True)
class SavedValues:
    """In each method, `absent` is the value for a save from before the widget existed. None makes it required."""

    values: Mapping[str, Any]
    linked: Collection[str] = ()
    unknown: Collection[str] = ()  # linked to something that is only known when the workflow runs

    def __contains__(self, name: str) -> bool:
        return name in self.values or name in self.linked

    def get(self, name: str, absent: Any = None) -> Any:
        if name in self.unknown:
            raise Unconvertible(
                f"{name} needs converting, but comes over a link whose value is not in the workflow. "
                "Link a Primitive node with that value in its place, and try again"
            )
        value = self.values.get(name, absent)
        if value is None:
            raise Unconvertible(f"it has no saved value for {name}")
        return value

    def number(self, name: str, low: float, high: float, absent: float | None = None) -> float:
        value = self.get(name, absent)
        try:
            number = float(value)  # as ComfyUI does with an API prompt's "0.8"
        except (TypeError, ValueError, OverflowError):
            raise _bad_value(name, value, "a number") from None
        if not low <= number <= high:
            raise _bad_value(name, value, f"between {low:g} and {high:g}")
        return number

    def count(self, name: str, absent: int | None = 0) -> int:
        return int(self.number(name, 0, 2**63, absent))

    def flag(self, name: str, absent: bool = False) -> bool:
        value = self.get(name, absent)
        return value.strip().lower() not in ("", "off", "false", "0", "no") if isinstance(value, str) else bool(value)

    def text(self, name: str, absent: str | None = "") -> str:
        value = self.get(name, absent)
        if not isinstance(value, (str, int, float)):
            raise _bad_value(name, value, "text")
        return plain(value)

    def choice(self, name: str, meanings: Mapping[str, T], absent: str | None = None) -> T:
        value = self.text(name, absent)
        if value not in meanings:
            raise _bad_value(name, value, "a known choice")
        return meanings[value]

    def used(self, *names: str, off: tuple[Any, ...] = (False, "")) -> list[str]:
        """Those of `names` that are switched on, or whose value is unknown."""
        return [name for name in names if name in self.unknown or self.values.get(name) not in (None, *off)]

    def keep_link(self, name: str, read: Callable[[str], Any]) -> Any:
        """Read an input that means the same on the new node, and so keeps its link if it has one."""
        if name not in self.linked:
            return read(name)
        if name in self.unknown:
            return Linked(name, None)
        read(name)  # which refuses a bad value
        return Linked(name, self.get(name))


def _bad_value(name: str, value: Any, wanted: str) -> Unconvertible:
    return Unconvertible(f"{name} is '{one_line(value)}', which is not {wanted}")
