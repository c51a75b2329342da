"""Decides what one old node becomes, whichever format it is saved in. Nothing here edits a workflow."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .limits import MAX_VARIANTS
from .loaders import beyond_core, core_inputs
from .recipe import Recipe
from .saved import Linked, Saved, Unconvertible
from .table import PROMOTED_AS, Entry
from .target import DEFAULTS, WINNOW
from .text import shown


@dataclass(frozen=True)
class Feed:
    """What reaches an input from outside its node."""

    values: tuple[Any, ...] = ()  # several if instances of a subgraph differ; none if only a run can tell
    rewritable: bool = False  # they sit in promoted widgets that serve nothing else
    shared: bool = False  # they sit in promoted widgets that serve other nodes too


@dataclass
class Plan:
    entry: Entry
    recipe: Recipe
    kept_for: list[str]  # why an old loader stays
    values: dict[str, Any]  # of WinnowAttention, and of a core loader
    rewired: dict[str, str] = field(default_factory=dict)  # old input -> the new one that takes its link
    recoded: dict[str, dict[Any, Any]] = field(default_factory=dict)  # old input -> its promoted values, old to new
    cut: list[str] = field(default_factory=list)  # old inputs whose links go
    remarks: list[str] = field(default_factory=list)
    bypassed: bool = False

    @property
    def inputs(self) -> dict[str, Any]:
        return {name: self.values[name] for name in DEFAULTS}

    @property
    def loader_inputs(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name not in DEFAULTS}

    @property
    def is_sparse(self) -> bool:
        return bool(self.values["sparsity"]) or "sparsity" in self.rewired.values()

    def note(self) -> str:
        loader = self.entry.loader
        if loader is None:
            sentences = [f"became {WINNOW}"]
        elif self.kept_for:
            sentences = [
                f"has its attention switched off, and a {WINNOW} after it",
                f"No core loader offers {', '.join(self.kept_for)}, so this node is still missing "
                f"unless {loader.pack} is installed",
            ]
        else:
            sentences = [f"became {loader.core_type} and {WINNOW}"]
        if self.recipe.idle and not self.recoded:
            sentences.append("It was disabled, so sparsity is off and precision is 16-bit")
        if self.recipe.differences:
            sentences.append(f"Not equivalent: {'; '.join(self.recipe.differences)}")
        if self.cut:
            sentences.append(f"No longer set from outside the node: {', '.join(map(shown, self.cut))}")
        if self.bypassed:
            sentences.append(f"The {WINNOW} is bypassed, or it would switch off the sparsity of an earlier node")
        return ". ".join(sentences + self.remarks)


class NothingToConvert(Unconvertible):
    """A loader that leaves attention alone."""


def check_outputs(entry: Entry, outputs_used: int) -> None:
    if entry.loader is None and outputs_used > 1:
        raise Unconvertible(f"a second output is in use, and {WINNOW} has only the model")


def make_plan(entry: Entry, values: Mapping[str, Any], feeds: Mapping[str, Feed], outputs_used: int) -> Plan:
    """Convert the node once for each combination of fed values, and find one wiring that serves them all."""
    known = {name: feed.values for name, feed in feeds.items() if feed.values}
    if math.prod(map(len, known.values())) > MAX_VARIANTS:
        raise Unconvertible(f"the instances of its subgraph give it over {MAX_VARIANTS} combinations of values")
    values = {name: value for name, value in values.items() if value is not None}
    cases = [dict(zip(known, case, strict=True)) for case in itertools.product(*known.values())]
    unknown = feeds.keys() - known.keys()
    variants = [_variant(entry, Saved(values | case, feeds, unknown), outputs_used) for case in cases]
    if entry.loader and all(variant.recipe.idle for variant in variants):
        raise NothingToConvert(
            f"it leaves attention alone, so there is nothing to convert. It needs {entry.loader.pack}"
        )

    recipes = [variant.recipe for variant in variants]
    recipe = Recipe(
        recipes[0].inputs,
        tuple(dict.fromkeys(package for recipe in recipes for package in recipe.needs)),
        list(dict.fromkeys(difference for recipe in recipes for difference in recipe.differences)),
        all(recipe.idle for recipe in recipes),
    )
    plan = Plan(entry, recipe, variants[0].kept_for, dict(variants[0].values))
    for new, value in variants[0].values.items():
        if isinstance(value, Linked):
            plan.rewired[value.name] = new
            plan.values[new] = DEFAULTS.get(new, values.get(value.name, "")) if value.value is None else value.value
    for name, feed in feeds.items():
        if name not in plan.rewired and not (feed.rewritable and _recode(plan, name, cases, variants)):
            if not (entry.loader and plan.kept_for) or name in entry.loader.switch_off:
                plan.cut.append(name)

    if foreign := [shown(name) for name in plan.cut if name in unknown and not entry.has_input(str(name))]:
        raise Unconvertible(f"no known version of it has the linked input {', '.join(foreign)}")
    recoded = {plan.rewired[name] for name in plan.recoded}
    fixed = [{new: value for new, value in variant.values.items() if new not in recoded} for variant in variants]
    # Cutting such a link could leave the input to one other old node, which a second migration would then convert.
    contested = any(name in PROMOTED_AS and len(known.get(name, ())) > 1 and feeds[name].shared for name in plan.cut)
    if contested or any(other != fixed[0] for other in fixed):
        varying = ", ".join(shown(name) for name, fed in known.items() if len(fed) > 1)
        raise Unconvertible(
            f"the instances of its subgraph differ in {varying}, in a way that no promoted input of {WINNOW} "
            "can follow. Give them the same value, or unpack them, and migrate again"
        )
    return plan


def _variant(entry: Entry, old: Saved, outputs_used: int) -> Plan:
    recipe = entry.rule(old)
    plan = Plan(entry, recipe, [], DEFAULTS | recipe.inputs)
    if entry.loader:
        plan.kept_for = beyond_core(entry.loader, old, outputs_used)
        if not plan.kept_for:
            plan.values |= core_inputs(entry.loader, old)
    return plan


def _recode(plan: Plan, name: str, cases: list[dict[str, Any]], variants: list[Plan]) -> bool:
    """Keep `name` promoted as a new input, if its value alone decides that input's."""
    new = PROMOTED_AS.get(name)
    if new is None or new in plan.rewired.values():
        return False
    table: dict[Any, Any] = {}
    for case, variant in zip(cases, variants, strict=True):
        value = variant.values[new]
        if isinstance(value, Linked) or table.setdefault(case[name], value) != value:
            return False
    plan.rewired[name], plan.recoded[name] = new, table
    return True
