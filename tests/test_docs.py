"""The manual's examples print what it shows, and it leaves nothing public out."""

import re

import manual
import pytest

import mmd_scale as ms
from mmd_scale.jobs.config import RefitJob, Sweep
from mmd_scale.notes import CATALOGUE, Severity
from mmd_scale.sweeps.plan import Plan

every_page = pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.stem)


def page_text(name):
    return (manual.ROOT / "docs" / name).read_text("utf-8")


@every_page
def test_examples_print_what_is_shown(page):
    manual.run(page)


def test_a_stale_output_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("```python\nprint(1.3)\n```\n\n```text\n1.0\n```\n")
    with pytest.raises(AssertionError, match="but gives"):
        manual.run(page)


@every_page
def test_configurations_load_and_links_lead_somewhere(page, tmp_path):
    text = page.read_text("utf-8")
    for code in re.findall(r"^```toml\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        path = tmp_path / "a.toml"
        path.write_text(code)
        assert Plan.of(Sweep.load(path)) if "seeds" in code else RefitJob.load(path)
    for target in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_every_note_is_explained_under_its_severity():
    sections = dict(part.split("\n", 1) for part in page_text("notes.md").split("\n## ")[1:])
    listed = {
        code: severity
        for severity in Severity
        for code in re.findall(r"^\| `([\w-]+)` \|", sections[f"{severity.name.title()}s"], re.M)
    }
    assert listed == {code: severity for code, (severity, _) in CATALOGUE.items()}


def test_every_public_name_is_in_the_interface_and_the_reference():
    for name in dir(ms):
        assert f"`{name}" in page_text("interface.md")
        assert f"::: mmd_scale.{name}\n" in page_text("reference.md")
