"""Why a call was not sparse, and why it did not run on Winnow's kernels. Each value is the message for the user."""

from enum import Enum


class _Message(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class Cause(_Message):
    """Why a call was not meant to be sparse."""

    SPARSITY_OFF = "sparsity is off"
    UNDER_MIN_TOKENS = "under min_tokens"
    MOSTLY_REFERENCES = "too little to skip beside the references"
    TOO_LITTLE_WORK = "too quick already to gain by skipping"
    BEFORE_START = "before start_percent"
    AFTER_END = "after end_percent"
    IN_DENSE_STEPS = "in dense_steps"
    IN_DENSE_LAYERS = "in dense_layers"
    UNKNOWN_LAYER = "in no known layer, while dense_layers is set"

    # Calls that are not the model's main attention.
    CROSS_ATTENTION = "cross-attention"
    TEXT_REFINER = "text refiner"
    IMAGE_REFINER = "image refiner"
    AUDIO = "audio"
    GUIDES = "guides"
    REFERENCES = "the references' own attention"
    PREFIX = "the prompt's or a reference's own attention"
    IN_BLOCK_PATCH = "inside another node's block patch"
    OUTSIDE_MODEL = "outside the model"
    UNKNOWN_KIND = "of an unknown kind"


class Reason(_Message):
    """Why a call was passed through to the attention that it would have had without Winnow."""

    # Decided by routing.
    UNKNOWN_KEYWORD = "Winnow does not know a keyword"
    NEEDS_FLOAT32 = "the model asks for float32 scores"
    FORBIDS_8_BIT = "the model forbids 8-bit attention here"
    ON_CPU = "dense calls gain nothing on the CPU"
    IN_16_BIT = "16-bit leaves dense calls as they are"
    OTHER_BACKEND = "auto leaves dense calls to your own attention backend"
    NO_GAIN = "8 bits gain nothing at this size on this GPU"
    NO_EMPHASIS = "nothing to emphasise"
    ONLY_CAPTURING = "Winnow Capture only watches"
    NOT_SAMPLED = "only the sampled model is patched"

    # Found after routing, when the call is given to the kernels.
    UNREADABLE = "Winnow cannot read this call"
    UNSUPPORTED = "the kernels cannot take this call"
    KERNEL_FAILED = "the kernels failed"
    OUT_OF_MEMORY = "out of memory"
    CANCELLED = "cancelled"
