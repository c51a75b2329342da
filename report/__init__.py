"""A pass's record in words and as heat maps."""
