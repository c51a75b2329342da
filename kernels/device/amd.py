"""Kernel configs for AMD GPUs. None was timed: each compiles onto matrix instructions without heavy spills."""

from ..spec.kernel_config import KernelConfig

AMD_SHARED = 65_536  # bytes of LDS for a workgroup, on RDNA 3 and 4 and on CDNA 3


def amd_configs(family: str, width: int) -> list[KernelConfig]:
    return [KernelConfig(64, 32, 4, 1)]
