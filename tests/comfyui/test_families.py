"""A tiny instance of each family, sampled through the node. What its keys are is found by changing its inputs."""

import pytest
import torch
from tiny_sampling import SAME, SAME_ROW, on_top, relative_error, spans_of, tiny_of
from tiny_workflows import OTHER_CALLS, WORKFLOWS

from winnow_attention.sampling.record import Route

UNETS = ["SD1.5", "SDXL"]
JOINT = ["SD3.5 Medium", "Flux", "Qwen-Image", "Z-Image Omni", "HunyuanVideo", "LTX-2", "MiniMax-H3, references"]
JOINT += ["Krea 2, references", "MiniMax-H3, pictures in the prompt"]


@pytest.fixture
def tiny(name, tensor_options):
    return tiny_of(name, tensor_options["dtype"])


def main_calls(tiny, *per_call):
    """Those items, of lists with one for each call of a forward, that belong to the main attention."""
    return [items for call, *items in zip(tiny.workflow.calls, *per_call, strict=True) if call.isdigit()]


def rows_in(spans, count):
    rows = torch.zeros(count, dtype=torch.bool)
    for start, stop in spans:
        rows[start:stop] = True
    return rows


@pytest.mark.parametrize("name", WORKFLOWS)
def test_keeping_every_block_equals_the_unpatched_model(tiny):
    from winnow_attention.patches.install import last_record

    patched = tiny.patch(density=1.0)
    assert relative_error(tiny.sample(patched), tiny.sample(tiny.model)) < SAME
    assert len(last_record(patched).on(Route.SPARSE)) == sum(call.isdigit() for call in tiny.workflow.calls)


@pytest.mark.parametrize("name", WORKFLOWS)
def test_only_the_main_attention_is_sparse_and_only_the_rows_of_the_picture_and_long_references_change(tiny):
    record, seen = tiny.run(density=0.1, method="sla")  # at this size, clustered is too close to dense to show
    assert record.family == tiny.workflow.family
    assert not [note for note in record.notes if "protected" in note]
    routes = [entry.layer if entry.path is Route.SPARSE else entry.why_dense for entry in record.entries]
    assert routes == [OTHER_CALLS.get(call) or int(call) for call in tiny.workflow.calls]

    for entry, call, kinds in main_calls(tiny, record.entries, seen, tiny.kinds_of_keys):
        assert entry.token_layout.spans == spans_of(kinds)
        inputs = torch.tensor([kind not in ("picture", "padding") for kind in kinds])
        protected = rows_in(entry.protected, len(kinds))
        assert protected[inputs].all()
        assert not protected[torch.tensor([kind == "picture" for kind in kinds])].any()
        references = torch.tensor([kind == "reference" for kind in kinds])
        long_references = (references & (20 * references.sum() > len(kinds)))[: entry.tokens]
        errors, exact = call.row_errors(), protected[: entry.tokens] & ~long_references
        assert (errors[exact] < SAME_ROW).all()
        assert errors[~protected[: entry.tokens]].median() > 2 * SAME_ROW
        # Under sla, rows that share a block with an exact row are exact too.
        block = torch.arange(entry.tokens) // 128
        sparse_references = long_references & ~torch.isin(block, block[exact])
        assert not sparse_references.any() or errors[sparse_references].median() > 2 * SAME_ROW


@pytest.mark.parametrize("name", [name for name in WORKFLOWS if name not in UNETS])
def test_window_runs_on_the_grid_in_which_the_latent_really_lies(tiny):
    record, seen = tiny.run(method="window", density=0.1)
    last_column, last_row = (tiny.changed_keys("picture", where) for where in [(..., -1), (..., -1, slice(None))])
    calls = main_calls(tiny, record.entries, seen, tiny.kinds_of_keys, last_column, last_row)
    for entry, call, kinds, in_column, in_row in calls:
        picture = torch.tensor([kind == "picture" for kind in kinds])
        _, rows, columns = torch.unravel_index(torch.arange(picture.sum()), entry.token_layout.grid)
        assert torch.Size(entry.token_layout.grid).numel() == picture.sum()
        assert torch.equal(in_column[picture], columns == entry.token_layout.grid[2] - 1)
        assert torch.equal(in_row[picture], rows == entry.token_layout.grid[1] - 1)
        assert entry.path is Route.SPARSE
        assert call.row_errors()[picture[: entry.tokens]].median() > 2 * SAME_ROW
    # The video's queries alone are no grid over all the keys.
    assert any("clustered ran" in note for note in record.notes) == ("g" in tiny.workflow.calls)


@pytest.mark.parametrize("name", UNETS)
def test_window_runs_on_each_size_of_a_unet(tiny):
    sizes = []

    def note_size(below, *args, **kwargs):
        sizes.append((1, *kwargs["transformer_options"]["activations_shape"][2:]))
        return below(*args, **kwargs)

    record, _ = tiny.run(on_top(tiny.model, note_size), method="window", density=0.1)
    assert all(entry.path is Route.SPARSE for (entry,) in main_calls(tiny, record.entries))
    assert all(entry.token_layout.grid == size for entry, size in main_calls(tiny, record.entries, sizes))
    assert len(set(sizes)) == 2
    assert not [note for note in record.notes if "clustered ran" in note]


@pytest.mark.parametrize("name", ["Flux", "MiniMax-H3, references"])
@pytest.mark.parametrize(("protect", "exact"), [("text and audio", ("text", "audio")), ("off", ())])
def test_protect_chooses_the_kinds_that_stay_exact(tiny, protect, exact):
    record, seen = tiny.run(density=0.1, protect=protect)
    for entry, call, kinds in main_calls(tiny, record.entries, seen, tiny.kinds_of_keys):
        assert rows_in(entry.protected, len(kinds)).tolist() == [kind in exact for kind in kinds]
        for kind in set(kinds):
            errors = call.row_errors()[torch.tensor([other == kind for other in kinds])]
            assert errors.max() < SAME_ROW if kind in exact else errors.mean() > 2 * SAME_ROW


@pytest.mark.parametrize("name", JOINT)
def test_emphasis_equals_the_same_bias_given_as_a_mask(tiny):
    from winnow_attention.nodes import WinnowEmphasis

    biases = {"text": 2.5, "audio": -1.5, "reference": 1.75}
    calls = zip(tiny.workflow.calls, tiny.kinds_of_keys, strict=True)

    def masked(_, backend, q, k, v, heads, mask=None, **kwargs):
        call, kinds = next(calls)
        if call.isdigit():
            bias = torch.tensor([[[biases.get(kind, 0.0) for kind in kinds]]]).to(q)
            mask = bias if mask is None else (mask + bias).clamp(min=torch.finfo(q.dtype).min)
        return backend(q, k, v, heads, mask, **kwargs)

    expected = tiny.sample(on_top(tiny.model, masked))
    emphasised = WinnowEmphasis.execute(tiny.model, **biases)[0]
    effect = relative_error(tiny.sample(tiny.model), expected)
    assert effect > SAME
    for model in (emphasised, tiny.patch(emphasised, density=1.0)):
        assert relative_error(tiny.sample(model), expected) < min(SAME, effect / 4)
