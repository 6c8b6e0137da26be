"""The manual's examples run. A console block needs servers or installs, and is not run here."""

import re
import shlex

import pytest
from reference import ROOT

from mmd_scale.sweeps.config import Sweep
from mmd_scale.sweeps.plan import Plan

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_run_and_links_lead_somewhere(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    text, names = page.read_text("utf-8"), {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(code, names)
        elif language == "bash":
            for line in code.splitlines():
                result = cli(*shlex.split(line, comments=True)[1:])
                assert result.status == 0 and result.out, result.err
        elif language == "toml":
            (tmp_path / "a.toml").write_text(code)
            assert Plan.of(Sweep.load(tmp_path / "a.toml")).layout.variables
    for target in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / target).exists(), target
