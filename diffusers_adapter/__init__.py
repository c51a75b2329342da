"""Runs the self-attention of a diffusers transformer on Winnow."""
