"""A model that no family claims: self-attention is told by its lengths, and nothing is known of its tokens."""

from ...sampling.tokens import CROSS_ATTENTION, ForwardInputs, LayoutResolver, TokenLayout


def read(evaluation: ForwardInputs) -> LayoutResolver:
    context = evaluation.context
    text_len = context.shape[-2] if context is not None and context.ndim > 1 else None
    # Equal lengths alone do not make it self-attention: a small picture can have as many tokens as the prompt.
    return lambda q_len, kv_len: TokenLayout() if q_len == kv_len != text_len else CROSS_ATTENTION
