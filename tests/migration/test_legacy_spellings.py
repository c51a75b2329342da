"""A workflow converts alike however an editor, a script or a JSON library has saved it again."""

import json

import pytest
from legacy_graphs import FIXTURES, fixture

from winnow_attention.migration import migrate_workflow
from winnow_attention.migration.parsing import parse_json

NAMES = sorted(path.name for path in FIXTURES.glob("*.json") if path.name != "expected.json")


def respelled(workflow, number):
    """The JSON text with each number spelled by `number`."""
    marked = json.loads(json.dumps(workflow), parse_int="#{}#".format, parse_float="#{}#".format)
    parts = json.dumps(marked).replace('"#', "\0").replace('#"', "\0").split("\0")
    return "".join(number(float(part)) if index % 2 else part for index, part in enumerate(parts))


WRITERS = {
    "with every number a float": lambda workflow: respelled(workflow, repr),
    "with exponents": lambda workflow: respelled(workflow, "{:.16e}".format),
    "with no point in a whole number": lambda workflow: respelled(workflow, "{:.17g}".format),
    "with sorted keys": lambda workflow: json.dumps(workflow, sort_keys=True, indent="\t"),
    "by Notepad": lambda workflow: json.dumps(workflow, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "by PowerShell": lambda workflow: (json.dumps(workflow, indent=4) + "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_workflow_that_was_saved_again_converts_alike(writer):
    for name in NAMES:
        options = {"core": True, "aliases": {"H3Turbo": "H3SparseAttentionAdvanced"}}
        due = migrate_workflow(fixture(name), **options)
        result = migrate_workflow(parse_json(WRITERS[writer](fixture(name))), **options)
        assert due.changed and result.workflow == due.workflow and sorted(result.notes) == sorted(due.notes), name
