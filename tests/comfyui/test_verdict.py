"""One verdict for a clip, in a real server: in each node's output, in the browser's panels and in the figures."""

import json
import re
import uuid
from copy import deepcopy
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest
from live_server import NEEDS_SERVER, install_packs, running_server

from winnow_attention.cli.find_comfyui import PACK

pytestmark = NEEDS_SERVER


class Comparing:
    """The demo, sampled with and without Winnow and compared, as a workflow that no other test has run."""

    def __init__(self, server):
        self.server, self.id = server, str(uuid.uuid4())
        prompt = json.loads((PACK / "example_workflows" / "api" / "demo.json").read_text(encoding="utf-8"))
        del prompt["save"]
        prompt["model"]["inputs"].update(width=48, height=32, frames=2)
        prompt["winnow"]["inputs"].update(dense_layers="1-7")
        prompt["sampler"]["inputs"].update(steps=2, seed=uuid.UUID(self.id).int % 2**32)
        prompt["plain"], prompt["plain decode"] = deepcopy((prompt["sampler"], prompt["decode"]))
        prompt["plain"]["inputs"].update(model=["model", 0])
        prompt["plain decode"]["inputs"].update(latent=["plain", 0])
        clips = {"reference": ["plain decode", 0], "result": ["decode", 0]}
        self.prompt = prompt | {"compare": {"class_type": "WinnowCompare", "inputs": clips}}

    def run(self, **inputs):
        """The prompt's entry in the history."""
        self.prompt["winnow"]["inputs"].update(inputs)
        body = {"prompt": self.prompt, "extra_data": {"extra_pnginfo": {"workflow": {"id": self.id}}}}
        self.prompt_id = self.server.request("/prompt", body)["prompt_id"]
        return self.server.wait_for(f"/history/{self.prompt_id}")[self.prompt_id]

    def panels(self):
        return self.server.request(f"/winnow/report?workflow={self.id}")

    def figures(self):
        return self.server.request(f"/winnow/report/{self.prompt_id}")

    def rows(self):
        return {row["settings"]: row for row in self.panels()["nodes"]["compare"]["tables"][0]}


@pytest.fixture
def comparing(server):
    return Comparing(server)


def answer(panel, label):
    return next((one for one in panel["answers"] if one["label"] == label), None)


def test_the_measurements_are_the_verdict_everywhere_also_when_the_reference_is_cached(comparing, server):
    for quality in ("draft", "high", "high"):
        logged = len(server.log())
        outputs = comparing.run(quality=quality)["outputs"]
        panels, figures = comparing.panels(), comparing.figures()
        assert figures["speed_measured"] and figures["closeness_measured"] and not figures["fell_back"]
        for panel in (panels, panels["nodes"]["report"], panels["nodes"]["compare"]):
            assert answer(panel, "Closeness")["headline"] == figures["closeness"]
            assert answer(panel, "What to try") == answer(panels, "What to try")
        assert "for the same sampling without Winnow" in panels["text"] and "differ in more" not in panels["text"]
        assert f"Measured with quality {quality}, dense_layers 1-7" in outputs["compare"]["text"][0]
        assert json.loads(outputs["compare"]["winnow"][0])["psnr"] == figures["psnr"]
        said = [panels["text"], outputs["report"]["text"][0], outputs["compare"]["text"][0], server.log()[logged:]]
        assert not re.search("[Pp]robably", " ".join(said))
    assert figures["passes"][0]["cached"] and figures["passes"][0]["inputs"]["quality"] == "high"
    rows = comparing.rows()
    assert rows.keys() == {"draft", "high", "without Winnow"} and panels["tables"] == [list(rows.values())]
    assert (rows["high"]["psnr"], rows["high"]["current"]) == (f"{figures['psnr']:.1f} dB", True)


def test_only_results_for_the_same_reference_stand_together_and_other_changes_are_named(comparing):
    comparing.run(quality="draft")
    comparing.prompt["plain"]["inputs"]["seed"] += 1
    comparing.run(quality="high")
    assert comparing.rows().keys() == {"high"} and not comparing.figures()["speed_measured"]
    assert "Check that they have the same seed" in comparing.panels()["text"]


def test_after_an_error_compare_marks_its_old_result_and_the_report_names_the_error_beside_the_finished_run(comparing):
    comparing.run(quality="draft")
    comparing.prompt["start"] = {"class_type": "PrimitiveFloat", "inputs": {"value": 0.9}}
    for _ in range(2):
        assert not comparing.run(quality="high", start_percent=["start", 0], end_percent=0.5)["status"]["completed"]
    panels = comparing.panels()
    assert "failed: start_percent is 0.9 and end_percent is 0.5" in panels["text"]
    assert "quality draft" in panels["earlier"]["passes"][0]["title"] and not comparing.figures()["finished"]
    compare = panels["nodes"]["compare"]
    assert "did not finish" in compare["outdated"] and [one["label"] for one in compare["answers"]] == ["Closeness"]
    assert not comparing.rows()["draft"]["current"]


def test_a_run_without_winnow_on_either_side_is_not_taken_for_a_result(comparing):
    comparing.prompt["sampler"]["inputs"].update(model=["model", 0])
    assert "Identical" in (said := comparing.run()["outputs"]["compare"]["text"][0]) and "is not bypassed" in said
    assert comparing.rows() == {}


def test_samplers_behind_a_switch_are_measured_too(comparing):
    del comparing.prompt["report"]
    for decode, sampler in (("decode", "sampler"), ("plain decode", "plain")):
        switch = {"class_type": "ComfySwitchNode", "inputs": {"switch": True, "on_true": [sampler, 0]}}
        switch["inputs"]["on_false"] = ["model", 2]
        comparing.prompt[f"{sampler} switch"] = switch
        comparing.prompt[decode]["inputs"].update(latent=[f"{sampler} switch", 0])
    comparing.run()
    assert comparing.figures()["closeness_measured"] and comparing.figures()["speed_measured"]


def test_a_script_gets_figures_by_prompt_id_without_a_report_node(comparing, server):
    for node in ("report", "compare", "plain", "plain decode"):
        del comparing.prompt[node]
    comparing.prompt["decode"]["inputs"].update(latent=["sampler", 0])
    comparing.prompt["preview"] = {"class_type": "PreviewImage", "inputs": {"images": ["decode", 0]}}
    comparing.run(precision="int8", dense_layers="1-7, 99")
    figures = comparing.figures()
    (one,) = figures["passes"]
    assert (one["number"], one["precisions"], one["calls"]["sparse"]) == (1, ["int8"], 2) and one["seconds"] > 0
    assert figures["closeness"].startswith("Probably") and figures["psnr"] is None and not figures["speed_measured"]
    assert one["mistakes"] == ["dense_layers names 99, but this model's layers are 0 to 7."]
    manual = (PACK / "docs" / "interface.md").read_text(encoding="utf-8")
    assert [name for name in (*figures, *one) if f"`{name}`" not in manual] == []
    with pytest.raises(HTTPError, match="404"):
        server.request("/winnow/report/no-such-prompt")


@pytest.mark.exhaustive
def test_without_a_cache_the_clip_is_still_measured(tmp_path):
    with running_server(install_packs(tmp_path), options=["--cache-none"]) as server:
        comparing = Comparing(server)
        for quality in ("draft", "high"):
            comparing.run(quality=quality)
        assert comparing.figures()["closeness_measured"] and comparing.rows().keys() >= {"draft", "high"}


def test_a_cached_pass_is_found_after_many_others(comfyui):
    from made_up_passes import a_pass, sparse

    from winnow_attention.patches.reporting import runs
    from winnow_attention.patches.reporting.outcome import Outcome
    from winnow_attention.patches.reporting.prompt import PromptGraph

    def graph(seed):
        return PromptGraph({"1": {"class_type": "KSampler", "inputs": {"seed": seed}}})

    for seed in range(1000):
        made = runs.Made((a_pass(sparse(), sampler={"seconds": 100 + seed}),))
        runs._runs.append(runs.Run(made={graph(seed).signature("1"): made}))
    (found,) = Outcome(graph(0), runs.Run(), ["1"]).report.passes
    assert found.cached and found.speed.seconds == 100


def test_a_finished_prompt_is_worked_out_once_and_forgotten_with_the_history(comfyui, monkeypatch):
    import execution

    from winnow_attention.patches.reporting import panels

    def run(prompt_id):
        queue.put((0, prompt_id, {"1": {"class_type": "WinnowAttention", "inputs": {}}}, {}, []))
        queue.task_done(queue.get()[1], {}, None)
        return panels.latest_panels(queue, None)["prompt_id"]

    queue, read, finished = execution.PromptQueue(SimpleNamespace(queue_updated=lambda: None)), [], panels._finished
    monkeypatch.setattr(panels, "_finished", lambda item, runs: read.append(item["prompt"][1]) or finished(item, runs))
    assert [run("a"), run("b"), run("c")] == read == ["a", "b", "c"]
    queue.delete_history_item("c")
    assert panels.latest_panels(queue, None)["prompt_id"] == "b"
