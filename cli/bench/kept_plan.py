"""One layer's clustered attention, which keeps its plan between calls as the node does."""

from dataclasses import replace

from torch import Tensor

from ...kernels.library.api import Sparsity, attention
from ...sampling.plan_cache import PLAN_LIFETIME
from .conditions import PLAIN, Conditions

CALLS_PER_PLAN = PLAN_LIFETIME


class KeptPlan:
    """Plans inside its first call and every fourth after it, so their time and memory include the plan's."""

    def __init__(
        self, sparsity: Sparsity, early_calls: int = 0, early_limit: float | None = None, conditions: Conditions = PLAIN
    ) -> None:
        """The first `early_calls` calls have `early_limit` as their error limit."""
        self._sparsity, self._early_calls, self._early_limit = sparsity, early_calls, early_limit
        self._conditions, self._calls = conditions, 0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q, k, v and the output are (batch, tokens, heads, head_dim)."""
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        mask, causal, scale = self._conditions.mask, self._conditions.causal, self._conditions.scale
        if self._calls % CALLS_PER_PLAN == 0:
            self._plan = self._sparsity.plan(q, k, v, mask=mask, scale=scale)
        plan, precision = self._plan, self._conditions.sparse_precision
        if self._calls < self._early_calls:
            plan = replace(plan, sparsity=replace(plan.sparsity, error_limit=self._early_limit))
        self._calls += 1
        out = attention(q, k, v, mask=mask, causal=causal, scale=scale, precision=precision, sparsity=plan, strict=True)
        return out.transpose(1, 2)
