"""Turns what a workflow holds into text: an id for comparing, or a title for a one-line message."""

from typing import Any

_LONGEST = 80


def plain(value: Any) -> str:
    """The same text for 7, 7.0 and "7": JSON has one kind of number, and writers spell it as they like."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def one_line(value: Any) -> str:
    text = str(value)
    line = " ".join("".join(char if char.isprintable() else " " for char in text[:_LONGEST]).split())
    return line + "..." * (len(text) > _LONGEST)


def node_name(node_id: Any, title: Any, node_type: str, place: str = "") -> str:
    titled = f' "{one_line(title)}"' if title else ""
    return f"Node {one_line(node_id)}{titled} ({one_line(node_type)}){place}"
