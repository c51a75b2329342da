"""The user's own names for known nodes: a fork's id, or one from before a rename."""

import difflib
import re
from collections.abc import Mapping

from .rules.table import TABLE
from .rules.target import LOADER_OUTPUTS, WINNOW
from .rules.unconverted import NO_COUNTERPART
from .text import one_line

_KNOWN = {node_type.lower(): node_type for node_type in (*TABLE, *NO_COUNTERPART)}
_WRAPPING = " \t\u00a0\ufeff\"'`\u2018\u2019\u201c\u201d{}"
_DROPPED_BY_THE_FRONTEND = re.compile("[&<>\"'`=]")  # from the id of a node that is not installed
# The last separator divides an entry: the old id may contain one, but no known id does.
_ENTRY = re.compile(r"(.*)(?:->|=>|[=:\u2192])(.*)")


def parse_aliases(text: str) -> dict[str, str]:
    """Reads entries such as `Old = Known`, `Old: Known` or `Old -> Known`, between newlines, commas or semicolons."""
    aliases: dict[str, str] = {}
    for entry in (entry for line in text.splitlines() for entry in re.split("[,;]", line)):
        if not entry.strip(_WRAPPING):
            continue
        match = _ENTRY.fullmatch(entry)
        old, known = (side.strip(_WRAPPING) for side in match.groups()) if match else ("", "")
        if not old or not known or "=" in old or "->" in old:
            raise ValueError(
                f"The alias '{one_line(entry)}' is not one pair of node ids. "
                "Write each as 'MyFork = H3SLAAttention', with commas between them."
            )
        known = _known_id(old, known)
        if aliases.setdefault(old, known) != known:
            raise ValueError(
                f"'{one_line(old)}' is an alias of both {aliases[old]} and {known}. Remove one of the two."
            )
    return aliases


def checked_aliases(aliases: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(aliases, Mapping | None):
        raise ValueError("The aliases are not a mapping. Give them as {'MyFork': 'H3SLAAttention'}.")
    checked = {old: _known_id(old, str(known)) for old, known in (aliases or {}).items()}
    return {_DROPPED_BY_THE_FRONTEND.sub("", str(old)): known for old, known in checked.items()} | checked


def case_hint(node_type: str, aliases: Mapping[str, str]) -> str | None:
    """What to write, for an id that differs only in case from an alias or from a known id. ComfyUI tells them apart."""
    lower = node_type.lower()
    alias = next((old for old in aliases if str(old).lower() == lower), None)
    if alias is None and lower not in _KNOWN:
        return None
    other = f"the known id {_KNOWN[lower]}" if alias is None else f"your alias '{one_line(alias)}'"
    entry = f"{one_line(node_type)} = {_KNOWN[lower] if alias is None else aliases[alias]}"
    return f"its id differs from {other} in upper and lower case. If they are the same node, add the alias '{entry}'"


def _known_id(old: str, known: str) -> str:
    if old == WINNOW or old in LOADER_OUTPUTS:
        raise ValueError(f"{old} is what old nodes become, so it cannot be an alias. Remove that entry.")
    if known.lower() in _KNOWN:
        return _KNOWN[known.lower()]
    if known.lower().replace(" ", "") == WINNOW.lower():
        raise ValueError(
            f"The alias '{one_line(old)}' must name the old node that it is a copy of, so that Winnow can read its "
            f"values: for example '{one_line(old)} = PathchSageAttentionKJ'. It then becomes {WINNOW}."
        )
    if str(old).lower() in _KNOWN:
        fix = f"Put the known id last: '{one_line(known)} = {old}'."
    elif close := difflib.get_close_matches(one_line(known).lower(), _KNOWN, n=1):
        fix = f"Did you mean {_KNOWN[close[0]]}?"
    else:
        fix = "Use an id from the table in docs/migration.md."
    raise ValueError(f"The alias '{one_line(old)}' points to '{one_line(known)}', which Winnow does not know. {fix}")
