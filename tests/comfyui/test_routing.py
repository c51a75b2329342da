"""Routing and the schedule are pure, so a GPU's routes can be checked without one."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from winnow_attention.sampling.call import AttentionCall, CallSite, Forward
from winnow_attention.sampling.causes import Cause
from winnow_attention.sampling.int8_speed import CPU, GEFORCE, HOPPER, UNMEASURED
from winnow_attention.sampling.record import Route
from winnow_attention.sampling.routing import route
from winnow_attention.sampling.schedule import Schedule
from winnow_attention.sampling.settings import NodeInputs, Settings, ignored_inputs
from winnow_attention.sampling.tokens import Span, TokenLayout


def node(**inputs):
    return Settings.from_inputs(NodeInputs(**inputs))


def dense_route(chosen, q_len=8192, kv_len=8192, heads=24, dim=128, gpu=GEFORCE, other_backend=False, emphasised=()):
    q, k = (torch.empty(1, heads, length, dim, device="meta") for length in (q_len, kv_len))
    site = CallSite(Forward(0, Cause.IN_DENSE_STEPS, None), 0, TokenLayout(), emphasised, other_backend)
    return route(chosen, 1, AttentionCall(q, k, k), site, gpu)


@pytest.mark.parametrize(
    ("precision", "call", "expected"),
    [
        ("auto", {}, "int8"),
        ("auto", {"q_len": 4608, "kv_len": 4608}, "int8"),  # Flux at 1 MP
        ("auto", {"q_len": 2860, "kv_len": 2860, "heads": 32}, "int8"),  # LTX's first stage
        ("auto", {"q_len": 2860, "kv_len": 1024, "heads": 32}, "int8"),
        ("auto", {"q_len": 32760, "kv_len": 512, "heads": 40}, "int8"),  # Wan's cross-attention
        ("auto", {"q_len": 99999, "kv_len": 77}, None),
        ("auto", {"q_len": 126, "kv_len": 99999}, None),
        ("auto", {"other_backend": True}, None),
        ("fp8", {"other_backend": True, "kv_len": 512}, "fp8"),
        ("int8", {"gpu": CPU}, None),
        ("auto", {"gpu": HOPPER}, None),
        ("auto", {"gpu": HOPPER, "q_len": 16384, "kv_len": 16384}, "int8"),
        ("auto", {"gpu": UNMEASURED, "q_len": 99999, "kv_len": 99999}, None),
        ("auto", {"dim": 160, "q_len": 99999, "kv_len": 99999}, None),
        ("auto", {"heads": 2, "q_len": 2048, "kv_len": 2048}, None),
        ("16-bit", {"emphasised": (Span(0, 7, "text"),)}, "16-bit"),
        ("auto", {"emphasised": (Span(0, 7, "text"),), "other_backend": True}, "16-bit"),
        ("16-bit", {}, None),
    ],
)
def test_dense_calls_take_the_kernels_or_have_a_reason(precision, call, expected):
    path, _, reason, used, *_ = dense_route(node(precision=precision), **call)
    assert (path, used, bool(reason)) == (
        (Route.DENSE, expected, False) if expected else (Route.PASSED_THROUGH, None, True)
    )


@pytest.mark.parametrize(
    ("later", "q_len", "expected"), [("16-bit", 8192, "fp8"), ("auto", 100, "fp8"), ("auto", 8192, "int8")]
)
def test_the_earlier_node_gets_only_what_the_later_passes_through(later, q_len, expected):
    assert dense_route(node(precision=later).after(node(precision="fp8")), q_len).precision == expected


@pytest.mark.parametrize(
    ("quality", "expected"), [("draft", (0.06, 0)), ("balanced", (0.1, 0)), ("high", (0.2, 0)), ("custom", (0.5, 0))]
)
def test_with_sla_only_the_density_is_set(quality, expected):
    sparsity = node(quality=quality, method="sla", density=0.5, error_limit=0.3, block_size="64x128").sparsity
    assert (sparsity.density, sparsity.error_limit, sparsity.block_size) == (*expected, (64, 128))


@pytest.mark.parametrize(
    ("method", "ignored"), [("clustered", ["block_size"]), ("sla", ["error_limit"]), ("window", [])]
)
def test_each_method_greys_out_what_it_ignores_and_the_librarys_sla_keeps_its_guard(method, ignored):
    from winnow_attention import Sparsity

    assert ignored_inputs({"sparsity": True, "quality": "custom", "method": method}) == ignored
    assert Sparsity(method=method, error_limit=0.3).limit == 0.3


def main_route(chosen, picture, reference, may_quantize=True):
    """Of H3's call, which has 100 tokens of text, the reference, 400 of audio, then the picture."""
    spans = (
        Span(0, 100, "text"),
        Span(100, 100 + reference, "reference"),
        Span(100 + reference, 500 + reference, "audio"),
    )
    q = torch.empty(1, 56, 500 + reference + picture, 128, device="meta")
    call, site = AttentionCall(q, q, q), CallSite(Forward(0, None, None), 0, TokenLayout(spans))
    call.may_quantize = may_quantize
    return route(chosen, 1, call, site, GEFORCE)


@pytest.mark.parametrize(
    ("protect", "reference", "queries", "keys"),
    [
        ("all", 1000, ((0, 1500),), ((0, 1500),)),  # exactly a twentieth
        ("all", 1001, ((0, 100), (1101, 1501)), ((0, 1501),)),
        ("text and audio", 1001, ((0, 100), (1101, 1501)), ((0, 100), (1101, 1501))),
        ("off", 1001, (), ()),
    ],
)
def test_references_over_a_twentieth_of_the_tokens_are_protected_as_keys_alone(protect, reference, queries, keys):
    sparsity = main_route(node(protect=protect), 19500 - reference, reference).sparsity
    assert (sparsity.query_spans(20000), sparsity.key_spans(20000)) == (queries, keys)


@pytest.mark.parametrize(
    ("inputs", "picture", "may_quantize", "path"),
    [
        ({}, 5000, True, Route.DENSE),
        ({}, 30000, True, Route.SPARSE),
        ({}, 9000, True, Route.DENSE),
        ({}, 9000, False, Route.SPARSE),  # the dense call would be in 16 bits, as beside LTX's weak guides
        ({"protect": "text and audio"}, 5000, True, Route.SPARSE),
        ({"min_tokens": 0}, 1000, True, Route.SPARSE),
    ],
)
def test_a_call_that_is_mostly_kept_references_stays_dense_in_8_bits(inputs, picture, may_quantize, path):
    decision = main_route(node(**inputs), picture, 12000, may_quantize)
    assert (decision.path, decision.why_dense) == (path, None if path is Route.SPARSE else Cause.MOSTLY_REFERENCES)


@pytest.mark.parametrize(
    ("batch", "heads", "tokens", "gpu", "inputs", "is_sparse"),
    [
        (1, 12, 8192, GEFORCE, {}, False),  # Wan 1.3B
        (1, 12, 15000, GEFORCE, {}, True),
        (4, 12, 14040, GEFORCE, {}, False),  # whether or not ComfyUI batches the conditions
        (1, 24, 8612, GEFORCE, {}, False),  # Flux at 1440x1440
        (1, 48, 8228, GEFORCE, {}, True),  # Krea 2 at that size
        (1, 48, 8228, HOPPER, {}, False),
        (1, 32, 11440, HOPPER, {}, True),
        (1, 12, 8192, UNMEASURED, {}, False),
        (1, 12, 8192, CPU, {}, True),
        (1, 12, 8192, GEFORCE, {"min_tokens": 8191}, True),
        (1, 2, 100, GEFORCE, {"min_tokens": 0}, True),
        (1, 12, 10000, GEFORCE, {"min_tokens": 10000}, False),
    ],
)
def test_a_call_of_few_heads_stays_dense_unless_min_tokens_is_lowered(batch, heads, tokens, gpu, inputs, is_sparse):
    q = torch.empty(batch, heads, tokens, 128, device="meta")
    decision = route(node(**inputs), 1, AttentionCall(q, q, q), CallSite(Forward(0, None, None), 0, TokenLayout()), gpu)
    assert decision.why_dense is (None if is_sparse else Cause.TOO_LITTLE_WORK)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 1000), min_size=2, max_size=30, unique=True), st.booleans(), st.floats(0, 0.9))
def test_a_sigma_within_a_step_belongs_to_it_in_either_direction(levels, descending, part):
    sigmas = [level / 70 for level in sorted(levels, reverse=descending)]
    schedule = Schedule(node(), sigmas, lambda percent: 1 - percent)
    for step in range(len(sigmas) - 1):
        as_float32 = float(torch.tensor(sigmas[step] + part * (sigmas[step + 1] - sigmas[step])))
        assert schedule.advance(as_float32)[0] == step
