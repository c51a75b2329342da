"""The one-line notes that tell the user what becomes of each old node."""

from .rewrite import NodeRewrite, Variant
from .rules.saved import Linked
from .rules.target import TITLE
from .text import one_line

_MOST_LISTED = 4  # densities in one note


def converted_note(name: str, rewrite: NodeRewrite, missing: bool) -> str:
    """`missing` says that the old node is known not to be installed."""
    pack, loader = rewrite.known_node.pack, rewrite.known_node.loader
    subject = name
    if missing:
        absent = "this ComfyUI does not have it" if rewrite.known_node.core else f"{pack} is not installed"
        subject = f"{name} is missing: {absent}. It"
    if loader is None:
        sentences = [f"{subject} becomes {TITLE}"]
    elif rewrite.kept_for:
        sentences = [
            f"{subject} gets a {TITLE} after it, and its own attention is switched off",
            f"It still needs {pack}, as ComfyUI's own loaders lack {', '.join(rewrite.kept_for)}",
        ]
    else:
        sentences = [f"{subject} becomes ComfyUI's {loader.core_type}, followed by {TITLE}"]
    sentences += _what_to_expect(rewrite)
    if differences := dict.fromkeys(each for variant in rewrite.distinct for each in variant.conversion.differences):
        sentences.append(f"What differs: {'; '.join(differences)}")
    if rewrite.promoted:
        sentences.append(f"Now promoted, so that each use keeps its own value: {', '.join(rewrite.promoted)}")
    if rewrite.cut:
        sentences.append(f"No longer set from outside the node: {', '.join(map(one_line, rewrite.cut))}")
    return ". ".join(sentences + rewrite.remarks) + "."


def left_note(name: str, reason: object) -> str:
    return f"{name} is left as it is: {reason}."


def _what_to_expect(rewrite: NodeRewrite) -> list[str]:
    """From the values that the new node gets, in each use of its subgraph."""
    if rewrite.bypassed:
        return [f"That is bypassed, or it would switch off the sparsity of an earlier {TITLE}"]
    densities = _densities([variant for variant in rewrite.distinct if variant.values["sparsity"]])
    outcomes = list(dict.fromkeys(_outcome(variant, densities) for variant in rewrite.distinct))
    if len(outcomes) > 1:
        outcomes = [f"In {'other' if n else 'some'} uses of its subgraph, {each}" for n, each in enumerate(outcomes)]
    sentences = [outcome[0].upper() + outcome[1:] for outcome in outcomes]
    if any(not variant.values["sparsity"] and not variant.conversion.disabled for variant in rewrite.distinct):
        later = rewrite.before_sparse
        sentences += [
            "A later node switches sparsity on" if later else "For more speed, you can now switch sparsity on"
        ]
    return sentences


def _outcome(variant: Variant, densities: str) -> str:
    values = variant.values
    if variant.conversion.disabled:
        return "it was switched off and stays off, so the picture and the speed do not change"
    if not values["sparsity"]:
        picture = "the same" if values["precision"] == "16-bit" else "nearly the same"
        speed = "" if variant.conversion.differences else ", at a similar speed"  # a difference says how it changes
        return f"its sparsity is off and its precision is {values['precision']}, so the picture stays {picture}{speed}"
    if values["quality"] != "custom":
        return (
            f"its method is {values['method']} and its quality {values['quality']}. That chooses what to skip in "
            "another way, so the picture and the speed will change"
        )
    as_before = "" if values["method"] == "clustered" else ", as before"
    return (
        f"its density (the share of attention computed) {f'is {densities}' if densities else 'comes over the link'}"
        f"{as_before}. Expect a similar picture and speed, not identical ones"
    )


def _densities(variants: list[Variant]) -> str:
    densities = (variant.values["density"] for variant in variants if variant.values["quality"] == "custom")
    known = (density.value if isinstance(density, Linked) else density for density in densities)
    values = sorted({float(density) for density in known if density is not None})
    if len(values) > _MOST_LISTED:
        return f"between {values[0]:g} and {values[-1]:g}"
    return " or ".join(f"{value:g}" for value in values)
