"""`SamplingRun`, the node's behaviour for a pipeline with its own loop. It needs no ComfyUI."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from winnow_attention import SamplingRun
from winnow_attention.sampling.record import Route


def randn(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_the_schedule_the_layers_and_the_protected_tokens_act_as_in_the_node():
    q, k, v = (randn(1, 2, 600, 64, seed=seed) for seed in range(3))
    dense, outputs = scaled_dot_product_attention(q, k, v), {}
    inputs = {"precision": "16-bit", "quality": "custom", "error_limit": 0, "min_tokens": 0}
    with SamplingRun(steps=4, layers=2, start_percent=0.25, dense_steps="-1", dense_layers="0", **inputs) as run:
        for step in range(4):
            run.begin_forward(step, randn(1, 4, 8, 8, seed=step))
            for layer in range(2):
                outputs[step, layer] = run.attention(q, k, v, layer=layer, protected=[(0, 77)])
    sparse = run.record.on(Route.SPARSE)
    assert [(entry.step, entry.layer) for entry in sparse] == [(1, 1), (2, 1)]
    assert sparse[0].planned and all(0 < entry.density < 1 and entry.error > 0 for entry in sparse)
    assert [place for place, out in outputs.items() if not torch.equal(out, dense)] == [(1, 1), (2, 1)]
    torch.testing.assert_close(outputs[1, 1][:, :, :77], dense[:, :, :77], atol=1e-3, rtol=1e-3)


def test_a_call_before_a_forward_or_a_step_outside_the_pass_says_what_to_do():
    x, run = torch.zeros(1, 1, 8, 64), SamplingRun(steps=2, layers=1)
    with pytest.raises(RuntimeError, match="begin_forward"):
        run.attention(x, x, x, layer=0)
    with pytest.raises(ValueError, match="from 0 to 1"):
        run.begin_forward(2, x)


def test_conditions_give_the_same_bits_batched_or_one_after_the_other():
    def outputs(forwards):
        with SamplingRun(steps=1, layers=1, min_tokens=0, quality="custom", error_limit=0) as run:
            for q, k, v in zip(*(x.chunk(forwards) for x in qkv), strict=True):
                run.begin_forward(0, latent.expand(len(q), -1))
                yield run.attention(q, k, v, layer=0, protected=[(0, 77)])
        assert sum(entry.planned for entry in run.record.entries) == 1

    qkv, latent = [randn(2, 2, 877, 64, seed=seed) for seed in range(3)], randn(1, 99, seed=3)
    assert torch.equal(*(torch.cat(list(outputs(forwards))) for forwards in (1, 2)))
