"""Nodes that only hold a value, which a migration can therefore read through a link."""

from typing import Any

PRIMITIVES = (
    "PrimitiveNode",
    "PrimitiveBoolean",
    "PrimitiveInt",
    "PrimitiveFloat",
    "PrimitiveString",
    "PrimitiveStringMultiline",
    "BOOLConstant",
    "INTConstant",
    "FloatConstant",
    "StringConstant",
)


def is_scalar(value: Any) -> bool:
    return isinstance(value, (str, int, float))
