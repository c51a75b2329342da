"""The ways to choose key blocks, one a file."""
