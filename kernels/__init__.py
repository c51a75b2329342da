"""Tensors in, tensors out. Nothing here imports ComfyUI, and only `jit` needs Triton."""
