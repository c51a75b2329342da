"""What a caller asks of sparse attention."""

from dataclasses import dataclass
from numbers import Real

METHODS = ("sla",)
BLOCK_SIZES = ((128, 64), (128, 128), (64, 128), (64, 64), (32, 32))  # queries, keys


@dataclass(frozen=True)
class Sparsity:
    """Each block of queries attends to the share `density` of the key blocks, chosen by `method`."""

    method: str = METHODS[0]
    density: float = 0.1
    error_limit: float | None = None
    block_size: tuple[int, int] = BLOCK_SIZES[0]

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method cannot be {self.method!r}. Choose one of: {', '.join(METHODS)}.")
        if not (isinstance(self.density, Real) and 0 < self.density <= 1):
            raise ValueError(f"density is {self.density!r}. Give the share of blocks to keep, above 0 and up to 1.")
        if not (self.error_limit is None or (isinstance(self.error_limit, Real) and self.error_limit >= 0)):
            raise ValueError(f"error_limit is {self.error_limit!r}. Give a relative error such as 0.2, or 0 for none.")
        object.__setattr__(self, "block_size", checked_block_size(self.block_size))


def checked_block_size(block_size: object) -> tuple[int, int]:
    for known in BLOCK_SIZES:
        if block_size in (known, list(known)):
            return known
    raise ValueError(f"block_size cannot be {block_size!r}. Choose one of: {', '.join(map(str, BLOCK_SIZES))}.")
