"""Constants that the Triton kernels and the PyTorch reference share."""

import math

LOG2_E = math.log2(math.e)
TINY = 1e-30
NO_TOKEN = 2**31 - 1

SMOOTHING_ROWS, V_ROWS = 512, 128  # sampled for the statistics of q and k, and of v
MAX_SMOOTH_SCALE = 16.0  # a channel may be small in the sample and large in the other rows
TRIM = 4.0  # a value so many mean deviations out takes no part in v's statistics

PLAN_ROWS, PLAN_DIMS = 1024, 16  # the sample that finds a head's main directions, and how many it keeps
BASIS_ROUNDS, BASIS_FLOOR = 3, 1e-3  # of subspace iteration; a column cancelled to this share is rounding noise
RIDGE = 1e-3  # of the keys' mean variance, added to each channel's before whitening
CHANNEL_GROUP = 128  # channels that are whitened together
PROBES = 64  # queries that find the sinks
SINKS, OUTLIERS = 64, 64  # keys that every query block keeps

MASS_ROWS = 32  # of a query block, that rank the key blocks
# The most keys sampled for the covariance of k and v. Sampling only a quarter of a head's can triple a small error.
COVARIANCE_ROWS = 32768
MAX_GAIN = 2.0  # of the first-order term

AUDIT_ROWS = 256  # of a head; fewer make the audit too noisy to guard with
AUDIT_PARTS = 4  # the kernels split the keys between so many programs (split-K)
AUDIT_CEILING = 1e15  # in units of v's spread: larger values count as this, so that their squares stay finite
FLAT = 0.01  # an output that varies by less than this share of v's spread is judged against that share
GUARD_ROUNDS = 3  # counts that the guard tries before it makes a head dense
LEVELS_PER_OCTAVE = 2.0  # a level is half as many blocks again, and two levels about halve the error
