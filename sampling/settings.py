"""What the user chose on Winnow's nodes, checked and resolved."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from ..kernels.spec.precision import MODES
from ..kernels.spec.sparsity import BLOCK_SIZES, METHODS, PRESETS, SparsityConfig, preset
from .emphasis import Emphasis
from .index_list import IndexList

PRECISIONS = ("auto", "fp8", "int8", "16-bit")  # those that the node offers
QUALITIES = (*PRESETS, "custom")
BLOCK_SIZE_NAMES = {f"{q}x{k}": (q, k) for q, k in BLOCK_SIZES}
# Learned padding tokens are few, and may act as sinks.
PROTECTED_KINDS = {"all": ("text", "audio", "reference", "padding"), "text and audio": ("text", "audio"), "off": ()}


@dataclass(frozen=True)
class NodeInputs:
    """The node's widgets with their defaults, which an API prompt also gets for the optional ones that it omits."""

    sparsity: bool = True
    precision: str = PRECISIONS[0]
    quality: str = QUALITIES[0]
    method: str = METHODS[0]
    density: float = 0.1
    error_limit: float = 0.2
    start_percent: float = 0.0
    end_percent: float = 1.0
    dense_steps: str = ""
    dense_layers: str = ""
    min_tokens: int = 8192  # where sparse starts to beat dense 8 bits, by `benchmarks/run templates`
    block_size: str = next(iter(BLOCK_SIZE_NAMES))
    protect: str = "all"
    save_vram: bool = True

    @property
    def density_and_limit(self) -> tuple[float, float]:
        """The widgets' own, or the preset's in place of any that is ignored."""
        density, limit = preset(self.quality if self.quality in PRESETS else NodeInputs.quality, self.method)
        ignored = ignored_inputs({"quality": self.quality, "method": self.method})
        return (
            density if "density" in ignored else self.density,
            limit if "error_limit" in ignored else self.error_limit,
        )


_ALWAYS_USED = ("sparsity", "precision", "save_vram")
_DENSE: dict[str, list[bool | str]] = {"sparsity": [False]}
# An input has no effect while any of the other inputs listed for it has one of the listed values.
IGNORED_WHEN: dict[str, dict[str, list[bool | str]]] = {
    **{field.name: _DENSE for field in fields(NodeInputs) if field.name not in _ALWAYS_USED},
    "density": _DENSE | {"quality": list(PRESETS)},
    "error_limit": _DENSE | {"quality": list(PRESETS), "method": ["sla"]},
    "block_size": _DENSE | {"method": ["clustered"]},
}


def ignored_inputs(values: Mapping[str, Any]) -> list[str]:
    """The inputs that these values leave without effect, and that the browser greys out."""
    return [
        name for name, rule in IGNORED_WHEN.items() if any(values.get(other) in idle for other, idle in rule.items())
    ]


@dataclass(frozen=True)
class Settings:
    sparsity: SparsityConfig | None
    precisions: tuple[str, ...]  # one for each WinnowAttention node on the model, from the last to the first
    start_percent: float
    end_percent: float
    dense_steps: IndexList
    dense_layers: IndexList
    min_tokens: int
    protect: tuple[str, ...]  # the kinds of token to protect
    emphasis: Emphasis
    for_speed: bool = True  # whether a pass that gains nothing is worth a warning
    overrules_sparsity: bool = False  # whether an earlier node's sparsity was dropped for this one's
    captures: tuple[Any, ...] = ()
    inputs: NodeInputs | None = None  # of the WinnowAttention node that decides sparsity, for the report

    @property
    def saves_vram(self) -> bool:
        """Pieces may round differently. With sparsity off and 16 bits, the result is that of no node, bit for bit."""
        is_approximate = self.sparsity is not None or any(name != "16-bit" for name in self.precisions)
        return is_approximate and self.inputs is not None and self.inputs.save_vram

    @classmethod
    def from_inputs(cls, given: NodeInputs) -> "Settings":
        """Raises ValueError, naming the input. ComfyUI checks typed values, but not those that come over a link."""
        inputs = replace(given, **{name: getattr(NodeInputs, name) for name in ignored_inputs(vars(given))})
        _check_choice("precision", inputs.precision, tuple(dict.fromkeys([*PRECISIONS, *MODES])))
        _check_choice("quality", inputs.quality, QUALITIES)
        _check_choice("block_size", inputs.block_size, tuple(BLOCK_SIZE_NAMES))
        _check_choice("protect", inputs.protect, tuple(PROTECTED_KINDS))
        if not 0 <= inputs.start_percent <= inputs.end_percent <= 1:
            raise ValueError(
                f"start_percent is {inputs.start_percent:g} and end_percent is {inputs.end_percent:g}. "
                f"Both go from 0 to 1, and the start cannot be after the end: try {NodeInputs.start_percent} and 1.0."
            )
        return cls(
            sparsity=_sparsity(inputs) if inputs.sparsity else None,
            precisions=(inputs.precision,),
            start_percent=inputs.start_percent,
            end_percent=inputs.end_percent,
            dense_steps=IndexList.parse(inputs.dense_steps, "dense_steps"),
            dense_layers=IndexList.parse(inputs.dense_layers, "dense_layers"),
            min_tokens=inputs.min_tokens,
            protect=PROTECTED_KINDS[inputs.protect],
            emphasis=Emphasis(),
            inputs=given,
        )

    @classmethod
    def from_emphasis(cls, emphasis: Emphasis) -> "Settings":
        dense = cls.from_inputs(NodeInputs(sparsity=False))
        return replace(dense, precisions=(), emphasis=emphasis, for_speed=False, inputs=None)

    @classmethod
    def from_capture(cls, request: Any) -> "Settings":
        return replace(cls.from_emphasis(Emphasis()), captures=(request,))

    def after(self, earlier: "Settings") -> "Settings":
        """The combined settings of this node and an earlier one. Emphases add up, and every capture is kept.

        The later WinnowAttention decides sparsity, and what it would pass through gets the earlier one's precision.
        """
        precisions, emphasis = self.precisions + earlier.precisions, self.emphasis.plus(earlier.emphasis)
        captures = earlier.captures + self.captures
        if not self.precisions:
            return replace(earlier, emphasis=emphasis, captures=captures)
        overrules = earlier.overrules_sparsity or earlier.sparsity is not None
        return replace(self, precisions=precisions, emphasis=emphasis, captures=captures, overrules_sparsity=overrules)


def _sparsity(inputs: NodeInputs) -> SparsityConfig:
    density, error_limit = inputs.density_and_limit
    block_size = BLOCK_SIZE_NAMES[inputs.block_size]
    return SparsityConfig(method=inputs.method, density=density, error_limit=error_limit, block_size=block_size)


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} cannot be {value!r}. Choose one of: {', '.join(choices)}.")
