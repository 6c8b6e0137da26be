"""A benchmark's tables reach the manual whole, or not at all."""

import ast
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import printing
import publish
import pytest

ENDING = f"\n{printing.FINISHED} in 1 s.\n"


def table(name, *values):
    return f"| {name} | value |\n|---|---|\n" + "".join(f"| a | {each} |\n" for each in values)


@pytest.fixture
def manual(tmp_path):
    (tmp_path / "trust.md").write_text(f"Before.\n\n{table('first', 0)}\nAfter.\n")
    (tmp_path / "performance.md").write_text(
        f"{table('second')}\n{table('twice')}\n{table('twice')}"
    )
    return tmp_path


def test_tables_replace_those_with_their_headings(manual):
    publish.publish(f"{table('first')}\n{table('second', 1, 2)}{ENDING}", manual)
    assert (manual / "trust.md").read_text() == f"Before.\n\n{table('first')}\nAfter.\n"
    assert (manual / "performance.md").read_text().startswith(table("second", 1, 2))


def test_a_message_within_a_table_is_dropped(manual):
    publish.publish(f"{table('first', 1)}A library's message\n| a | 2 |\n{ENDING}", manual)
    assert table("first", 1, 2) in (manual / "trust.md").read_text()


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("", "failed"),
        (table("unknown", 1) + ENDING, "has 0 tables"),
        (table("twice", 1) + ENDING, "has 2 tables"),
        (table("first", 2) + ENDING, "two printed tables"),
        (table("second", "1 | 2") + ENDING, "differ in length"),
    ],
)
def test_a_faulty_output_changes_nothing(manual, rest, cause):
    before = [page.read_text() for page in sorted(manual.iterdir())]
    with pytest.raises(ValueError, match=cause):
        publish.publish(f"{table('first', 1)}\n{rest}", manual)
    assert [page.read_text() for page in sorted(manual.iterdir())] == before


def test_only_a_run_with_the_default_options_is_published(manual, monkeypatch, capsys):
    def part(sets=200):
        printing.heading("first", "value")
        printing.row("a", sets)

    monkeypatch.setattr(sys, "argv", ["benchmark.py", "sets=2"])
    printing.run(part)
    with pytest.raises(ValueError, match="was given options"):
        publish.publish(capsys.readouterr().out, manual)
    monkeypatch.setattr(sys, "argv", ["benchmark.py", "part"])
    printing.run(part)
    publish.publish(capsys.readouterr().out, manual)
    assert table("first", 200) in (manual / "trust.md").read_text()


def test_benchmarks_that_publish_at_once_lose_nothing(manual):
    names = [f"table {k}" for k in range(50)]
    (manual / "trust.md").write_text("\n".join(map(table, names)))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: publish.publish(table(name, 1) + ENDING, manual), names))
    assert (manual / "trust.md").read_text() == "\n".join(table(name, 1) for name in names)


def test_the_manual_has_the_tables_that_the_benchmarks_print():
    printed = [
        "| " + " | ".join(map(ast.literal_eval, node.args)) + " |"
        for file in Path(publish.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "heading"
    ]
    pages = "\n".join((publish.MANUAL / name).read_text("utf-8") for name in publish.PAGES)
    shown = [publish.heading_of(each) for each in publish.TABLE.findall(pages)]
    shown.remove("| work | passes | time | a worker's memory | traffic a task |")  # not measured
    assert sorted(printed) == sorted(shown)
