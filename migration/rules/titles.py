"""Tells the title that a node came with from one that the user gave it."""

import re
from typing import Any

# Most titles spell out the node's id. These do not.
_OTHER_TITLES = (
    "Model Sparse Attention",
    "Sol-Attn (sparse attention)",
    "Patch Flash Attention 2",
    "Patch Comfy Kitchen Attention",
    "Comfy-Kitchen Attention Enabler",
    "Patch Sage Attention KJ (KJ Alternative) (Swwan)",
    "Attention: Sage 3 (Blackwell)",
    "XB-BOX - SageAttention Accelerator",
    "XB-BOX - Acceleration Mode Selector",
)


def is_default_title(title: Any, *node_types: str) -> bool:
    return not title or _letters(str(title)) in map(_letters, (*node_types, *_OTHER_TITLES))


def _letters(name: str) -> str:
    return re.sub(r"[\s_()-]|path?ch", "", name.lower()).replace("memoryefficient", "memeff")
