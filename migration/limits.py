"""How large and how deep a workflow may be. Large real ones have a few MB, a thousand nodes and a dozen levels."""

from typing import Any

MAX_BYTES = 64 * 2**20
MAX_NODES = 100_000
MAX_DEPTH = 100  # lists and objects within each other
MAX_PROMOTIONS = 50  # subgraphs that one widget is promoted through
MAX_VARIANTS = 256  # combinations of values that the instances of a subgraph give one node


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise ValueError(f"The workflow has {count:,} nodes, and the limit is {MAX_NODES:,}. Migrate it in parts.")


def checked_copy(value: Any, depth: int = 0) -> Any:
    """A deep copy of parsed JSON. Raises ValueError long before Python would run out of stack."""
    if not isinstance(value, (dict, list)):
        return value
    if depth == MAX_DEPTH:
        raise ValueError(f"The JSON is nested more than {MAX_DEPTH} levels deep. Export the workflow again.")
    if isinstance(value, list):
        return [checked_copy(item, depth + 1) for item in value]
    return {key: checked_copy(item, depth + 1) for key, item in value.items()}
