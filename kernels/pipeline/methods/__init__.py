"""The ways to choose keys, one a file.

Each has `count`, how much a query block keeps beyond what is always kept, and `choices`, which yields the main loop's
operands for one round after another. `options.MOMENTS` says what packing must find for it.
"""

from . import clustered, sla, window

METHODS = {"clustered": clustered, "sla": sla, "window": window}
