"""The types and constants that the other folders share."""
