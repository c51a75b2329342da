"""Replaces other packs' attention nodes with WinnowAttention: workflow JSON in, workflow JSON out."""

from .aliases import parse_aliases
from .limits import MAX_BYTES
from .migrate import Migration, legacy_nodes, migrate_workflow

__all__ = ["MAX_BYTES", "Migration", "legacy_nodes", "migrate_workflow", "parse_aliases"]
