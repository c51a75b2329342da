"""The ways to choose key blocks, one a file.

Each has MOMENTS, the `KeyMoments` that it needs; `count`, the key blocks to keep beyond those that are always kept;
and `rank`, which scores every pair of a query block and a key block, and may give a tail for the skipped ones.
"""

from . import clustered, sla, window

METHODS = {"clustered": clustered, "sla": sla, "window": window}
