"""The settings that keep a call dense, as its record words them. `verdict` finds the cure by these words."""

SPARSITY_OFF = "sparsity is off"
UNDER_MIN_TOKENS = "under min_tokens"  # after the call's number of tokens
BEFORE_START = "before start_percent"
AFTER_END = "after end_percent"
IN_DENSE_STEPS = "in dense_steps"
IN_DENSE_LAYERS = "in dense_layers"
COUNTING_LAYERS = "counting the layers for dense_layers"
