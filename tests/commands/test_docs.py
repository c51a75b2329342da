"""The manual's links lead somewhere."""

import re

import pytest

from winnow_attention.cli.find_comfyui import PACK

PAGES = [*PACK.glob("*.md"), *PACK.glob("[!.]*/*.md"), *PACK.glob("web/docs/*.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.relative_to(PACK).as_posix())
def test_each_link_names_a_file_and_one_of_its_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
