"""Runs the manual's examples: python tests/manual.py [--refresh] [PAGE ...]

A python or bash block runs, and a text block right after it is what it prints. A console block
needs servers or installs, and does not run. --refresh rewrites the text blocks and the figures.
"""

import contextlib
import io
import math
import re
import shlex
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

from sweeping import fill

import mmd_scale as ms
from mmd_scale.cli import main
from mmd_scale.jobs.config import Sweep
from mmd_scale.sweeps.plan import Plan

ROOT = Path(__file__).absolute().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SWEEPS = ROOT / "docs/sweeps.md"
EXAMPLE = re.compile(r"^```(python|bash)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.S | re.M)
NUMBER = re.compile(r"(-?\d+\.\d+(?:e[-+]\d+)?)")


def study():
    """The sweep that sweeps.md has its reader run, without the wait for Prefect."""
    config, *_ = re.findall(r"^```toml\n(.*?)^```", SWEEPS.read_text("utf-8"), re.S | re.M)
    Path("study.toml").write_text(config)
    fill(Plan.of(Sweep.load("study.toml")), Path("study.zarr").absolute())


def command(line):
    errors = io.StringIO()
    with contextlib.redirect_stderr(errors):
        try:
            main(shlex.split(line, comments=True)[1:])
        except SystemExit as ended:
            assert not ended.code, f"{line}: {errors.getvalue()}"


def printed(language, code, names):
    """An example may warn only if the reader is shown the note."""
    out = io.StringIO()
    with contextlib.redirect_stdout(out), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ms.MMDWarning)
        if language == "python":
            exec(code, names)
        else:
            for line in code.replace("\\\n", "").splitlines():
                command(line)
    for each in caught:
        assert each.category is not ms.MMDWarning or str(each.message) in out.getvalue(), each
    return "".join(line.rstrip() + "\n" for line in out.getvalue().splitlines())


def last_place(number):
    """A number with an exponent is a bound or a p-value, of which only the size matters."""
    return 1e-5 if "e" in number else 1.5 * 10.0 ** -len(number.partition(".")[2])


def agree(shown, output):
    """The same words, and numbers within what another CPU's rounding does to a chain."""
    one, other = (NUMBER.split(re.sub(r"\s+", " ", text).strip()) for text in (shown, output))
    return one[::2] == other[::2] and all(
        math.isclose(float(a), float(b), rel_tol=0.02, abs_tol=last_place(a))
        for a, b in zip(one[1::2], other[1::2], strict=True)
    )


def run(page, refresh=False):
    text, names, stale = page.read_text("utf-8"), {}, []

    def with_fresh_output(example):
        output = printed(example[1], example[2], names)
        if example[3] is None:
            return example[0]
        if not agree(example[3], output):
            stale.append((example[3], output))
        return f"```{example[1]}\n{example[2]}```\n\n```text\n{output}```"

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in ("examples", "flows"):
            shutil.copytree(ROOT / name, name)
        if page == SWEEPS:
            study()
        fresh = EXAMPLE.sub(with_fresh_output, text)
        if refresh:
            page.write_text(fresh, "utf-8")
            for figure in Path().glob("*.png"):
                if f"figures/{figure.name})" in text:
                    shutil.copy(figure, ROOT / "docs/figures")
    assert refresh or not stale, "{} shows\n{}\nbut gives\n{}".format(page.name, *stale[0])


if __name__ == "__main__":
    for name in [each for each in sys.argv[1:] if each != "--refresh"] or PAGES:
        run(Path(name).absolute(), "--refresh" in sys.argv)
