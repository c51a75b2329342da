"""What pip users call."""
