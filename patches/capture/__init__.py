"""The Winnow Capture node's work: what was asked for, and saving it."""
