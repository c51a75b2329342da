"""What a GPU can run, how to launch on it, and why it failed."""
