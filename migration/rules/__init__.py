"""The old nodes that Winnow knows, and how the values of each become those of WinnowAttention."""
