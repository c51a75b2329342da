"""Launch policy for AMD GPUs. Nothing here was timed: it is what compiles onto matrix instructions with few spills."""

from ..spec.kernel_config import KernelConfig

AMD_SHARED = 65_536  # bytes of LDS for a workgroup, on RDNA 3 and 4 and on CDNA 3


def amd_configs(family: str, width: int, gathered: bool) -> list[KernelConfig]:
    """For the kernels that loop over keys. An RDNA wave has registers for only 16 rows of queries."""
    if gathered and width > 128:  # a whole block of queries would not fit in LDS
        return [KernelConfig(32, 32, amd_warps(family, 4), 1)]
    if family == "CDNA 3":
        return [KernelConfig(128, 32, 4, 1) if width <= 128 else KernelConfig(64, 32, 4, 1)]
    if width <= 128:
        return [KernelConfig(128, 32, 8, 1)]
    return [KernelConfig(32, 32, 8, 1) if family == "RDNA 3" else KernelConfig(64, 16, 4, 1)]


def amd_warps(family: str, warps: int) -> int:
    """For the other kernels, from NVIDIA's number. RDNA has fewer registers to spare for a product's operands."""
    return warps if family == "CDNA 3" else min(16, 2 * warps)
