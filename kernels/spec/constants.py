"""Constants that the Triton kernels and the PyTorch reference share."""

import math

LOG2_E = math.log2(math.e)
SMOOTHING_ROWS = 512
MAX_SMOOTH_SCALE = 16.0  # a channel may be small in the sample and large in the other rows
TINY = 1e-30

PLAN_ROWS, PLAN_DIMS = 1024, 16  # the sample that finds a head's main directions, and how many it keeps
BASIS_ROUNDS, BASIS_FLOOR = 3, 1e-3  # of subspace iteration; a column cancelled to this share is rounding noise
MASS_ROWS = 64  # of a query block, at most, that estimate the key blocks' softmax mass
AUDIT_ROWS = 256  # a head, at least; fewer make the audit too noisy to guard with
AUDIT_STEP = 293  # from one audited row's place in its block to the next one's: a prime above any block's size
AUDIT_CEILING = 1e15  # larger values count as this, so that their squares stay finite
AUDIT_PARTS = 5  # the kernels attend the audit's rows in four stretches of keys, and the tail
CORRECTION_GROUP = 8  # query blocks that share a correction
# The tail's weights assume that channels vary independently, and overshoot where outliers vary together. The audit
# tries lowering its logits by one and by two TAIL_SHIFTs, where that cuts the error to SHIFT_MARGIN of what it was.
TAIL_SHIFT, SHIFT_MARGIN = -2.5, 0.8
