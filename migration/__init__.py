"""Replaces other packs' attention nodes with WinnowAttention: workflow JSON in, workflow JSON out."""

from .aliases import parse_aliases
from .migrate import Migration, legacy_nodes, migrate_workflow

__all__ = ["Migration", "legacy_nodes", "migrate_workflow", "parse_aliases"]
