"""A workflow's own words, made fit for a one-line message."""

from typing import Any

_LONGEST = 80


def shown(value: Any) -> str:
    text = str(value)
    line = " ".join("".join(char if char.isprintable() else " " for char in text[:_LONGEST]).split())
    return line + "..." * (len(text) > _LONGEST)


def node_name(node_id: Any, title: Any, node_type: str, place: str = "") -> str:
    titled = f' "{shown(title)}"' if title else ""
    return f"Node {shown(node_id)}{titled} ({shown(node_type)}){place}"
