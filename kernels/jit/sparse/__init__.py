"""The kernels between packing and the main loop, which choose a call's blocks, and the audit after it."""
