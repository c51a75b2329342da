"""Shortens text from a workflow, such as a title, for use in a one-line message."""

from typing import Any

_LONGEST = 80


def one_line(value: Any) -> str:
    text = str(value)
    line = " ".join("".join(char if char.isprintable() else " " for char in text[:_LONGEST]).split())
    return line + "..." * (len(text) > _LONGEST)


def node_name(node_id: Any, title: Any, node_type: str, place: str = "") -> str:
    titled = f' "{one_line(title)}"' if title else ""
    return f"Node {one_line(node_id)}{titled} ({one_line(node_type)}){place}"
