"""The kernels that order a head's tokens."""
