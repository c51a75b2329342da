"""Winnow's routes and its /prompt handler, in a real server."""

import json
import sys
from unittest import mock
from urllib.error import HTTPError

import pytest
from live_server import NEEDS_SERVER

from winnow_attention.cli.find_comfyui import PACK

pytestmark = NEEDS_SERVER

SLA = {"sparsity_ratio": 0.5, "block_size": "64", "min_seq_len": 0, "dense_steps": "", "dense_last_steps": 0}


def prompt_with(**patches):
    """The demo at a tiny size, with these (type, inputs) between its model and its sampler."""
    prompt = json.loads((PACK / "example_workflows" / "api" / "demo.json").read_text(encoding="utf-8"))
    prompt["model"]["inputs"].update(width=32, height=32, frames=2)
    del prompt["winnow"], prompt["decode"], prompt["save"]
    last = "model"
    for name, (kind, inputs) in patches.items():
        prompt[name], last = {"class_type": kind, "inputs": {"model": [last, 0], **inputs}}, name
    prompt["sampler"]["inputs"].update(model=[last, 0], steps=2)
    return prompt


def refusal(server, route, body):
    with pytest.raises(HTTPError) as raised:
        server.request(route, body)
    assert raised.value.code == 400
    return json.load(raised.value)


def test_a_scripts_prompt_runs_with_its_missing_node_converted_and_the_report_is_served(server):
    prompt, earlier = prompt_with(old=("H3SLAAttention", SLA)), len(server.log())
    for seed in (1, 2):
        prompt["sampler"]["inputs"].update(seed=seed)
        text = server.run(prompt)["report"]["text"][0]
        assert "16 sparse" in text
    notes = [line for line in server.log()[earlier:].splitlines() if "H3SLAAttention" in line]
    assert notes and len(notes) == len(set(notes))
    report = server.request("/api/winnow/report")
    assert report["text"] == text and len(report["passes"]) == 1


def test_an_installed_node_in_a_prompt_is_left_alone(server):
    prompt = prompt_with(sage=("PathchSageAttentionKJ", {"sage_attention": "disabled"}), old=("H3SLAAttention", SLA))
    prompt_id = server.request("/prompt", {"prompt": prompt})["prompt_id"]
    ran = server.wait_for(f"/history/{prompt_id}")[prompt_id]["prompt"][2]
    assert ran["sage"] == prompt["sage"] and ran["old"]["class_type"] == "WinnowAttention"


def test_the_users_aliases_apply_to_prompts(server):
    prompt = prompt_with(old=("ForkedSLA", SLA))
    assert "ForkedSLA" in refusal(server, "/prompt", {"prompt": prompt})["error"]["message"]
    server.set_setting("Winnow.Migration.Aliases", "ForkedSLA = H3SLAAttention")
    try:
        assert "16 sparse" in server.run(prompt)["report"]["text"][0]
    finally:
        server.set_setting("Winnow.Migration.Aliases", "")


def test_a_mistake_in_the_aliases_is_logged_for_each_prompt_that_it_costs(server):
    earlier = len(server.log())
    server.set_setting("Winnow.Migration.Aliases", "ForkedSLA = H3SLAAttentoin")
    try:
        for _ in range(2):
            refusal(server, "/prompt", {"prompt": prompt_with(old=("ForkedSLA", SLA))})
    finally:
        server.set_setting("Winnow.Migration.Aliases", "")
    assert server.log()[earlier:].count("Did you mean H3SLAAttention?") == 2


def test_a_prompt_that_the_migration_refuses_still_runs(server):
    prompt, deep = prompt_with(), []
    for _ in range(300):
        deep = [deep]
    prompt["model"]["_meta"] = {"title": "model", "nested": deep}
    prompt["note"] = {"class_type": "PreviewAny", "inputs": {"source": "text"}}
    assert server.run(prompt)["report"]["text"]
    prompt["note"]["class_type"], earlier = "NotInstalled", len(server.log())
    assert "NotInstalled" in refusal(server, "/prompt", {"prompt": prompt})["error"]["message"]
    assert "The prompt goes on as it came" in server.log()[earlier:]


@pytest.mark.parametrize(("scope", "converted"), [("missing", ["old"]), ("broken", ["sage", "old"]), ("all", None)])
def test_the_route_converts_what_is_missing_or_also_broken_or_all(server, scope, converted):
    prompt = prompt_with(sage=("PathchSageAttentionKJ", {"sage_attention": "auto"}), old=("H3SLAAttention", SLA))
    answer = server.request("/winnow/migrate", {"workflow": prompt, "convert": scope, "aliases": "nonsense"})
    ours = [name for name, node in answer["workflow"].items() if node["class_type"] == "WinnowAttention"]
    assert ours == (converted or ["sage", "old"]) and answer["changed"] == len(ours)
    assert answer["broken"] == [{"type": "PathchSageAttentionKJ", "package": "sageattention"}]
    assert "nonsense" in answer["alias_problem"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("migrate", []),
        ("migrate", {"workflow": "workflow.json"}),
        ("migrate", {"workflow": prompt_with(), "convert": ["some"]}),
        ("migrate", {"workflow": prompt_with(), "aliases": {"a": "b"}}),
        ("migrate", {"workflow": prompt_with(), "prompt": "a cat"}),
        ("aliases", {"aliases": "Fork = NoSuchNode"}),
    ],
)
def test_a_bad_request_gets_one_line(server, route, body):
    assert len(refusal(server, f"/winnow/{route}", body)["error"].splitlines()) == 1


@pytest.mark.parametrize(
    "package", ["comfy_kitchen", "flash_attn", "sageattention", "sageattn3", "spas_sage_attn", "triton", "xformers"]
)
@pytest.mark.parametrize("source", ["", "raise OSError('undefined symbol')"], ids=["works", "built for another torch"])
def test_an_old_nodes_package_counts_only_if_it_imports(comfyui, tmp_path, monkeypatch, package, source):
    from winnow_attention.nodes.server.packages import can_import

    (tmp_path / f"{package}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        sys.modules.pop(package, None)
        assert can_import.__wrapped__(package) == (not source)
