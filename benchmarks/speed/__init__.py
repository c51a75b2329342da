"""Time and memory: of one call, of a whole step, and projected onto GeForce cards."""
