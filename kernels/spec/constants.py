"""Constants that the Triton kernels and the PyTorch reference share."""

import math

LOG2_E = math.log2(math.e)
TINY = 1e-30
NO_TOKEN = 2**31 - 1

SMOOTHING_ROWS, V_ROWS = 512, 128  # rows sampled for the statistics of q and k, and of v
LEAST_RANGE = 1 / 256  # of a channel of q or k, as a share of the widest one's: the other rows may pass the sample
TRIM = 4.0  # a value so many mean deviations from the mean takes no part in v's statistics
# Where P.V is summed in float16, a typical value is stored as 1 / V_HEADROOM, and none as more than V_LIMIT.
# A sum over 4,096 keys then cannot overflow.
V_HEADROOM, V_LIMIT = 128.0, 15.0

PLAN_ROWS, PLAN_DIMS = 1024, 32  # the sample that finds a head's principal components, and how many are kept
BASIS_ROUNDS, BASIS_FLOOR = 3, 1e-3  # rounds of subspace iteration; a column cancelled to this share is rounding noise
FEATURE_STEP = 1 / 32  # features are INT8, in steps of this share of the first component's standard deviation
POWER_ROUNDS = 5  # of power iteration, for the direction along which a group of tokens is split
RECUTS = 2  # times that a group is split again, between the means of its two halves
REFINING_PASSES, PAIRINGS = 2, 16  # of k-means over the query blocks; a power of two that sets each pass's rounds
RIDGE = 1e-3  # the share of the keys' mean variance that is added to each channel's before whitening
CHANNEL_GROUP = 128  # channels that are whitened together
OUTLIERS = 64  # the least number of unusual keys that every query keeps

QUERY_BLOCK = 64  # queries that keep the same keys, in the clustered method
KEY_TILE = 64  # its keys are packed, and sampled for the threshold, so many at a time
POOL_GROUP = 32  # pools that one program scores
LIST_WINDOW = 2048  # kept keys that the main loop lists, and sums in float16, at a time
FEWEST_KEYS = 256  # or the outliers would crowd out a short call's other keys
WIDEN = 1.3  # a key is ranked by its logit plus so many times its spread over the block's queries
SKETCHES = 128  # the query blocks whose sketches measure that spread
SKIPPED_VARIANCE = 0.92  # the variance of skipped keys' logits, over their pool's: those that vary most are kept
SIGN_PRIME = 8191  # a query's sign in its block's sketch is the parity of its slot's square, modulo this
HALF_WEIGHT = 0.8  # in that ranking, of what the better half of the block adds to the logit
ODD = 8.0  # a query whose risk is so many times its block's mean risk is left out of the block's mean
MAX_RISK = 1e32  # so that a sum of risks stays finite

EXACT_ROWS = 64  # a head's riskiest queries, which are attended densely
AUDIT_ROWS = 256  # a sharp head with a tail has its error in a few rows. A method without one takes half as many
LEAST_SHARE = 1e-4  # the audit draws a row as if the tail had at least this share of it, as the tail may miss a key
# Dense rows are few, so their keys are split between programs (split-K): in the main loop, and in the audit.
DENSE_PARTS, AUDIT_PARTS = 4, 8
AUDIT_LISTS = AUDIT_ROWS // QUERY_BLOCK * AUDIT_PARTS  # its programs for a head, each with a list of keys
AUDIT_CEILING = 1e15  # the audit scales v's largest value to this at most, so that its squares stay finite
FLAT = 0.01  # an output that varies by less than this share of v's spread is judged against that share
GOLDEN, SILVER = 0.6180339887, 0.4142135624  # irrational steps, so that the audit's rows share no period with a grid

TRIES = 3  # sparse tries of a head before the guard makes it dense
AIM = 0.9  # the guard aims at this share of the limit, so that a second try is rare
KEYS_PER_ERROR = 1.6  # to divide a head's error by x, multiply its keys by about x to this power
LEAST_RISE, MOST_FALL = 1.25, 0.7  # of a head's keys: for a second try, and from one step to the next
