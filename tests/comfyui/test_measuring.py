"""The figures in a run's record and report, and that taking them leaves the render alone."""

import pytest
import torch

from winnow_attention.demo.model import LAYERS
from winnow_attention.kernels.pipeline import attend
from winnow_attention.patches.call import ComfyCall
from winnow_attention.report.passes import PassReport
from winnow_attention.sampling.record import CallRecord, Route, RunRecord

pytestmark = pytest.mark.usefixtures("comfyui")

FEW_BLOCKS = {"quality": "custom", "density": 0.2, "block_size": "32x32"}


def details(record):
    return " ".join(PassReport.of(record, "model").lines)


class Clock:
    """Time passes only when a test says so, and by a microsecond a reading."""

    now = 0.0

    def sleep(self, seconds):
        self.now += seconds

    def read(self):
        self.sleep(1e-6)
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("winnow_attention.sampling.stopwatch.Stopwatch._now", clock.read)
    return clock


def with_slow_override(model, clock, calls):
    def override(backend, q, k, *args, **kwargs):
        calls.append(q.shape[1])
        clock.sleep(0.05 * (q.shape == k.shape))
        return backend(q, k, *args, **kwargs)

    clone = model.clone()
    clone.model_options["transformer_options"]["optimized_attention_override"] = override
    return clone


def test_the_details_give_the_mean_and_worst_error_and_the_raised_heads():
    record = RunRecord(entries=[CallRecord(step, 5, Route.SPARSE, precision="int8") for step in (0, 1)])
    findings = [[[0.1, 0.1]], [[0.1, 0.1]], [[0, 0]]], [[[0.1, 0.9]], [[0.1, 0.3]], [[0, 4]]]
    for entry, found in zip(record.entries, findings, strict=True):
        record.defer_stats(entry, *torch.tensor(found))
    record.close()
    line = details(record)
    assert "density 0.30" in line
    assert "error 0.150 on average, 0.300 at worst (step 1, layer 5). 1 of 4 heads" in line


@pytest.mark.parametrize("method", ["clustered", "window"])
def test_the_guard_trades_density_for_error_and_the_record_shows_it(toy, method):
    free, guarded = (
        toy.run(toy.patch(method=method, error_limit=limit, **FEW_BLOCKS), steps=1).on(Route.SPARSE)
        for limit in (0, 0.02)
    )
    assert sum(entry.raised_heads for entry in free) == 0 < sum(entry.raised_heads for entry in guarded)
    assert sum(entry.density for entry in free) < sum(entry.density for entry in guarded)
    assert sum(entry.error for entry in free) > sum(entry.error for entry in guarded)


def test_sla_keeps_its_density_whatever_the_nodes_error_limit(toy):
    free, limited = (toy.patch(method="sla", error_limit=limit, **FEW_BLOCKS) for limit in (0, 0.02))
    assert torch.equal(toy.sample(free, steps=1), toy.sample(limited, steps=1))
    assert max(entry.worst_error for entry in toy.record(limited).on(Route.SPARSE)) > 0.02


def test_a_slow_first_call_counts_as_warming_up(toy, clock, monkeypatch):
    run, delays = attend.run, iter([1.0])
    monkeypatch.setattr(attend, "run", lambda *args: clock.sleep(next(delays, 0)) or run(*args))
    record = toy.run(toy.patch(method="sla"), steps=1)
    assert record.warm_up_seconds > 0.7
    assert all(0 < entry.seconds < 0.7 and entry.dense_seconds > 0 for entry in record.on(Route.SPARSE))
    assert "to compile and warm up" in PassReport.of(record, "model").speed.answer().text
    assert {entry.seconds for entry in record.on(Route.PASSED_THROUGH)} == {None}


def test_long_passed_through_calls_measure_the_override_that_winnow_replaced(toy, clock, monkeypatch):
    monkeypatch.setattr("winnow_attention.patches.timing.TIMED_TOKENS", 100)
    record = toy.run(toy.patch(with_slow_override(toy.model, clock, []), dense_steps="0"))
    assert [entry.dense_seconds > 0.04 for entry in record.on(Route.SPARSE)] == [True] * LAYERS
    assert not record.estimate_skips_override


def test_an_override_never_sees_the_probe_and_the_details_say_so(toy):
    calls = []
    record = toy.run(toy.patch(with_slow_override(toy.model, Clock(), calls)), steps=1)
    assert len(calls) == LAYERS  # the cross-attention
    assert "measured without that other patch" in details(record)


@pytest.mark.parametrize("skip_reshape", [False, True])
def test_a_probe_runs_a_slice_and_scales_its_time(tensor_options, clock, monkeypatch, skip_reshape):
    from comfy.ldm.modules.attention import attention_pytorch

    from winnow_attention.patches import probe

    monkeypatch.setattr(probe, "MIN_ROWS", 0)
    x = torch.zeros((1, 2, 1024, 64) if skip_reshape else (1, 1024, 128), **tensor_options)
    mask, shapes = torch.zeros(1, 1024, **tensor_options).expand(1024, -1), []

    def backend(*args, **kwargs):
        shapes.append(attention_pytorch(*args, **kwargs).shape)
        clock.sleep(0.02)

    probed = probe.probe(backend, ComfyCall(x, x, x, 2, mask, skip_reshape=skip_reshape))
    assert set(shapes) == {(1, 128, 128)}
    assert probed.seconds() == pytest.approx(8 * 0.02, rel=0.01)
    assert probe.can_probe(attention_pytorch) and not probe.can_probe(backend)


@pytest.mark.parametrize(
    "part",
    [
        "patches.timing.probe",
        "patches.timing.Stopwatch",
        "patches.timing.VramMeter.after_call",
        "sampling.record.RunRecord.defer_stats",
        "sampling.record.RunRecord.close",
    ],
)
def test_a_fault_in_measuring_changes_no_bit_and_the_line_is_still_logged(toy, monkeypatch, winnow_log, part):
    def fail(*args):
        raise torch.OutOfMemoryError

    patched = toy.patch(dense_layers="2-7", **FEW_BLOCKS)
    expected = toy.sample(patched, steps=1)
    monkeypatch.setattr(f"winnow_attention.{part}", fail)
    assert torch.equal(toy.sample(patched, steps=1), expected)
    assert winnow_log()[1].startswith("Winnow: ") and "2 sparse" in details(toy.record(patched))


@pytest.mark.parametrize(
    ("inputs", "fix"),
    [
        ({"min_tokens": 9999}, "has 264 tokens, too few for min_tokens"),
        ({"sparsity": False}, "Turn sparsity on"),
        ({"start_percent": 0.9}, "Lower start_percent"),
        ({"dense_steps": "0"}, "fewer steps in dense_steps"),
    ],
)
def test_a_pass_in_which_winnow_did_nothing_warns_with_the_fix(toy, caplog, inputs, fix):
    toy.sample(toy.patch(**inputs), steps=1)
    (said,) = (record for record in caplog.records if record.name == "winnow")
    assert said.levelname == "WARNING"
    assert "Winnow did nothing" in said.message and fix in said.message


def test_a_stopwatch_reads_the_devices_own_time(tensor_options):
    from winnow_attention.sampling.stopwatch import Stopwatch

    watch = Stopwatch(torch.device(tensor_options["device"]))
    torch.ones(300, 300, **tensor_options).sum()
    watch.stop()
    assert watch.seconds() > 0


def test_the_vram_meter_reads_the_driver_once_a_step_and_leaves_pytorchs_peak_alone(monkeypatch):
    from winnow_attention.kernels.pipeline.chunking import scratch_bytes
    from winnow_attention.patches.reporting.vram import VramMeter

    free = iter([20e9, 6e9, 15e9, 15e9])  # of which PyTorch knows nothing, as under ComfyUI's memory compiler
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (next(free), 24e9))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda *_: pytest.fail("other nodes read that peak"))
    meter = VramMeter()
    for step, q_bytes in (0, 10**6), (0, 10**9), (1, 10**6), (1, 10**6):
        meter.after_call(torch.device("cuda", 0), step, q_bytes, None)
    assert meter.read(plan_bytes=5) == (18e9, scratch_bytes(10**9) + 5, 24e9)
    meter.after_call(torch.device("cuda", 0), 1, 10**6, workspace=3 * 10**9)  # as a group of heads has one
    assert meter.read(plan_bytes=0).winnow == 3 * 10**9


@pytest.mark.gpu
def test_a_pass_leaves_the_processs_peak_as_it_was_and_reports_memory_that_was_freed_again(toy):
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    peak = torch.cuda.max_memory_allocated()

    def use_two_gigabytes(*progress):
        assert torch.cuda.max_memory_allocated() >= peak
        torch.empty(2**31, dtype=torch.uint8, device="cuda")

    patched = toy.patch(dense_layers="2-7", **FEW_BLOCKS)
    toy.sample(patched, callback=use_two_gigabytes)
    assert 2**31 <= toy.record(patched).vram.peak <= toy.record(patched).vram.total
