"""One call, from top to bottom: chunk the heads, quantise, rank, audit, select, attend."""
