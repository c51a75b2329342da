"""The inputs that a rule gives WinnowAttention, and the steps that several rules share."""

from dataclasses import dataclass, field
from typing import Any

from .saved import SavedValues
from .target import DEFAULTS, MAX_MIN_TOKENS, MIN_DENSITY


@dataclass
class Conversion:
    inputs: dict[str, Any]  # of WinnowAttention, where they are not its defaults
    needs: tuple[str, ...] = ()  # the packages that the old node imports
    differences: list[str] = field(default_factory=list)
    disabled: bool = False  # the old node patched nothing

    def drop(self, names: list[str]) -> None:
        self.differences += [f"Winnow has no {name}" for name in names]

    def unless_disabled(self, old: SavedValues) -> "Conversion":
        """A disabled node keeps its settings, ready to be switched on. Only 16-bit leaves the output as it was."""
        if old.flag("enabled", True):
            return self
        return Conversion(self.inputs | disabled().inputs, disabled=True)

    def keep_share(self, share: Any, method: str = "sla") -> None:
        density = max(round(share, 6), MIN_DENSITY) if isinstance(share, float) else share
        if isinstance(share, float) and round(share, 6) < MIN_DENSITY:
            self.differences.append(f"Winnow's least density is {MIN_DENSITY}, where it had {share:g}")
        self.inputs.update(quality="custom", method=method, density=density, error_limit=0.0)

    def replace_threshold(self) -> None:
        self.inputs.update(quality="balanced", method="clustered")
        self.differences.append("quality takes the place of tau")

    def take_dense_calls(self, backend_input: str | None = None) -> None:
        """The old sparse nodes left dense calls alone, or to the backend that one of their inputs chose."""
        if backend_input:
            self.differences.append(f"precision, not {backend_input}, now decides how dense steps run")
        elif self.inputs["precision"] != "16-bit":
            self.differences.append("dense steps now run in 8 bits too")

    def carry_min_tokens(self, old: SavedValues, name: str) -> None:
        if name in old:
            self.inputs["min_tokens"] = least = old.keep_link(name, lambda name: min(old.count(name), MAX_MIN_TOKENS))
            if isinstance(least, int) and least < DEFAULTS["min_tokens"]:
                self.differences.append(f"short clips run faster with min_tokens at {DEFAULTS['min_tokens']}")
        else:
            self.differences.append(f"nothing is skipped in images or clips under {DEFAULTS['min_tokens']:,} tokens")


def disabled() -> Conversion:
    return Conversion({"sparsity": False, "precision": "16-bit"}, disabled=True)
