"""The one-line notes that tell the user what becomes of each old node."""

from .rewrite import NodeRewrite
from .rules.saved import Linked
from .rules.target import DEFAULTS, TITLE
from .text import one_line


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
    sentences.append(_what_to_expect(rewrite))
    if rewrite.conversion.differences:
        sentences.append(f"What differs: {'; '.join(rewrite.conversion.differences)}")
    if rewrite.cut:
        sentences.append(f"No longer set from outside the node: {', '.join(map(one_line, rewrite.cut))}")
    return ". ".join(sentences + rewrite.remarks) + "."


def left_note(name: str, reason: object) -> str:
    return f"{name} is left as it is: {reason}."


def _what_to_expect(rewrite: NodeRewrite) -> str:
    values = rewrite.values
    if rewrite.bypassed:
        return f"That is bypassed, or it would switch off the sparsity of an earlier {TITLE}"
    if rewrite.conversion.disabled:
        return "It was switched off and stays off, so the picture and the speed do not change"
    if not rewrite.is_sparse:
        picture = "the same" if values["precision"] == "16-bit" else "nearly the same"
        speed = "" if rewrite.conversion.differences else ", at a similar speed"  # a difference says how it changes
        advice = (
            "A later node switches sparsity on"
            if rewrite.before_sparse
            else "For more speed, you can now switch sparsity on"
        )
        return f"Its sparsity is off, so the picture stays {picture}{speed}. {advice}"
    if values["quality"] != "custom":
        return (
            f"Its quality is {values['quality']}: density {DEFAULTS['density']:g}, and more where the picture needs "
            "it. It chooses what to skip in another way, so the picture and the speed will change"
        )
    known = (density.value if isinstance(density, Linked) else density for density in rewrite.densities)
    densities = " or ".join(dict.fromkeys(f"{density:g}" for density in known if density is not None))
    return (
        f"Its density (the share of attention computed) {f'is {densities}' if densities else 'comes over the link'}, "
        "as before. Expect a similar picture and speed, not identical ones"
    )
