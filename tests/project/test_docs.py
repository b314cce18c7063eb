"""The docs' examples run, their figures are the results files', and their links lead somewhere."""

import json
import os
import re
import subprocess
import sys

import chart
import pytest
import table
import torch
from helpers.paths import ROOT

import fusepass
from fusepass.patterns import PATTERNS
from fusepass.tools import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def anchor_of(title):
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def run(page, names):
    for code in blocks(page):
        exec(compile(code, page, "exec"), names)
    return names


def test_no_page_has_examples_that_are_forgotten_here():
    manual = ("start", "models", "tools", "api", "patterns", "distributed")
    assert {name_of(page) for page in PAGES if blocks(page)} == {"README.md", *(f"docs/{name}.md" for name in manual)}


@pytest.mark.slow
def test_the_readme_runs_as_typed(tmp_path):
    code = "".join(blocks("README.md")) + "torch.testing.assert_close(result, attention(q, k, v, bias))"
    (script := tmp_path / "script.py").write_text(code)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("FUSEPASS_")}
    output = subprocess.check_output([sys.executable, script], env=variables, text=True)
    assert "attention" in output and "1 passed" in output, output


@pytest.mark.slow
def test_the_manual(monkeypatch):
    monkeypatch.setenv("FUSEPASS_INTERPRET", "1")
    with fusepass.record() as report:
        names = run("docs/api.md", run("docs/start.md", {}))
        run("docs/models.md", {})
    assert names["report"].fused and {site.pattern for site in report.fused} == {"trimul", "attention"}
    torch.testing.assert_close(names["direct"], names["result"], rtol=1e-4, atol=1e-4)


def test_the_tools(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    with torch.enable_grad():
        command, output = blocks("docs/tools.md", "console")[0].split("\n", 1)
        assert cli.main(command.split()[2:]) == 0 and capsys.readouterr().out == output
        assert len(run("docs/tools.md", {})["result"].checks) == 4


def test_adding_a_pattern():
    try:
        assert run("docs/patterns.md", {})["result"].checks[0].passed
    finally:
        PATTERNS.pop("linear_relu", None)


@pytest.mark.slow
def test_many_gpus(tmp_path):
    code = "import fusepass\nreport = (recording := fusepass.record()).__enter__()\n"
    code += "".join(blocks("docs/distributed.md")) + "print(len(report.fused), 'fused')"
    (script := tmp_path / "script.py").write_text(code)
    variables = {"FUSEPASS_INTERPRET": "1", "PYTHONPATH": str(ROOT / "examples")}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    assert "5 fused" in subprocess.check_output([sys.executable, script], env=os.environ | variables | alone, text=True)


def test_the_pages_and_the_chart_hold_the_results_files():
    for path, text in table.pages().items():
        assert "<!-- end of" in text and path.read_text(encoding="utf-8") == text, "run python bench/table.py"
    shown = {name for page in PAGES for name in re.findall(r"<!-- end of (\w+) -->", page.read_text(encoding="utf-8"))}
    assert shown >= {"results", "lengths", "models", "sweep", "host"}
    assert chart.fingerprint(json.loads(table.MODELS.read_text())) in table.CHART.read_text(encoding="utf-8")


def test_the_chart_is_drawn_from_the_results():
    pytest.importorskip("matplotlib")
    results = json.loads(table.MODELS.read_text())
    row = results["models"]["llama"]["training"]
    row["inductor"]["ms"], row["fusepass"]["ms"] = 990.0, 123.75
    assert "8.00×, 123.8 ms" in chart.draw(results, table.MODES).decode()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    links = re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        text = (page.parent / (name or page.name)).read_text(encoding="utf-8")
        headings = {anchor_of(title) for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)}
        assert not anchor or anchor in headings, f"{name}#{anchor}"
