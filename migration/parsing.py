"""Parses a workflow's JSON, and refuses one that is too large or too deep."""

import json
from typing import Any

# Large real workflows have a few MB, a thousand nodes and a dozen levels.
MAX_BYTES = 64 * 2**20
MAX_NODES = 100_000
MAX_DEPTH = 100  # lists and objects within each other, or subgraphs


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"It is larger than the limit of {MAX_BYTES // 2**20} MB. Give a workflow that ComfyUI saved.")


def parse_json(data: bytes | str) -> Any:
    """Bytes may be UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    check_size(len(data))
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}, column {error.colno}: {error.msg}" if error.doc.strip() else "it is empty"
    except UnicodeDecodeError:
        cause = "it is not UTF-8 or UTF-16 text"
    except (RecursionError, ValueError):
        cause = "it is nested too deeply, or holds a number of thousands of digits"
    raise ValueError(f"It is not a workflow's JSON ({cause}). Use a file from ComfyUI's Export or Export (API).")


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise ValueError(
            f"The workflow has at least {count:,} nodes, with each use of a subgraph counted, and the limit is "
            f"{MAX_NODES:,}. Migrate it in parts."
        )


def checked_copy(value: Any, depth: int = 0) -> Any:
    """A deep copy of parsed JSON. Raises ValueError long before Python would run out of stack."""
    if not isinstance(value, (dict, list)):
        return value
    if depth == MAX_DEPTH:
        raise ValueError(f"The JSON is nested more than {MAX_DEPTH} levels deep. Export the workflow again.")
    if isinstance(value, list):
        return [checked_copy(item, depth + 1) for item in value]
    return {key: checked_copy(item, depth + 1) for key, item in value.items()}
