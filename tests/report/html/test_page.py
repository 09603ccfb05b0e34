"""The page in a real browser."""

import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import acccheck
from acccheck import plan
from acccheck.base import formats
from acccheck.base.skips import Reason
from acccheck.cli import main
from acccheck.dumps import kernel_dump
from acccheck.plan.definitions import Definition
from acccheck.report.findings import Finding, Place
from acccheck.report.records import FailureKind, GraphRecord
from acccheck.report.results import Report
from acccheck.snapshot import Snapshot
from tests.harness import python
from tests.report.reports import (
    UNDECIDED,
    failure,
    finished,
    first_nan,
    kernel,
    of_rank,
    output,
    saved,
    skipped,
)

# The browser is to read local files and reach nothing else.
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
]
MARKUP = "</script></pre><!--<b id=injected>'\"&amp;{{ 7*7 }}"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens the page of what is in tmp_path. It must load nothing else, and log no error."""
    page, problems, path = browser.new_page(), [], tmp_path / "report.html"
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on(
        "request", lambda asked: asked.url.startswith(path.as_uri()) or problems.append(asked.url)
    )

    def open_page(folder=tmp_path):
        assert main(["report", str(folder), "--html"]) in (0, 1, 2)
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert not problems


def failing_run(folder, name="relu_0", code="y = x.relu()"):
    """A kernel that is wrong in the last column, with its dump."""
    ops = (
        plan.Op("add", "aten.add.Tensor(x, 1)", "aten.add.Tensor", ("x",), "m.py:3", "x = x + 1"),
        plan.Op("relu", "aten.relu.default(add)", "aten.relu.default", ("add",), "m.py:4", code),
    )
    unit = plan.Unit((0,), slice=plan.Slice(("x",), (), ops, ("relu",)))
    source = kernel_dump.KernelSource(
        name, Definition("triton", f"tl.store(out, tmp0)  # {code}"), {}
    )
    (folder / "k").mkdir(parents=True)
    (folder / "k/replay.py").touch()
    (folder / "k/unit.json").write_text(
        formats.to_json(kernel_dump.KernelDump(name, name, "g", unit, (source,)))
    )
    expected = torch.zeros(4, 8)
    actual = expected.index_fill(1, torch.tensor(7), 5)
    Snapshot(name, 1, {}, (actual,), (expected,)).save(folder / "k/data_fail_1.pth")
    paths = {"snapshot": "k/data_fail_1.pth", "script": "k/replay.py"}
    wrong = {"output": 0, "mismatched": 4, "total": 32}
    return Report(
        [kernel("fine", passed=6, skipped=2), kernel(name, failed=2, outputs=[output(error=1.0)])],
        failures=[failure(name, source="m.py:4", mismatches=[wrong], **paths)],
    )


def test_a_failure_with_its_heat_map_and_code(visit, tmp_path):
    saved(failing_run(tmp_path), tmp_path)
    page = visit()
    assert page.inner_text("h1") == "Mismatch found"
    assert page.inner_text(".tile") == "8 of 10\nlaunches checked (80%)"
    assert page.locator(".marked").all_inner_texts() == [
        "y = x.relu()",
        "relu = aten.relu.default(add)",
    ]
    assert "tl.store" in page.inner_text(".listing >> nth=2")
    assert len({pane.bounding_box()["y"] for pane in page.locator(".listing").all()}) == 1
    greens = (
        "c => [...c.getContext('2d').getImageData(0, 0, 8, 4).data].filter((_, i) => i % 4 == 1)"
    )
    assert [green < 100 for green in page.locator("canvas").evaluate(greens)] == (
        [False] * 7 + [True]
    ) * 4
    box = page.locator("canvas").bounding_box()
    page.hover("canvas", position={"x": box["width"] - 3, "y": box["height"] - 3})
    assert page.inner_text(".heat output") == "[3, 7]: got 5, eager 0, off by 5"


def failing_graph(folder, before, after, **fields):
    """A graph that takes a logarithm and scales it, with these factors before and after a pass."""

    def trace(scale):
        calls = {"log": [{"ref": "x"}], "mul": [{"ref": "log"}, {"float": scale}]}
        return {
            "steps": [
                {"op": f"aten.{op}", "args": args, "kwargs": {}, "results": [op]}
                | {"origin": [op, "m.py:4", False]}
                for op, args in calls.items()
            ]
        }

    report = failing_run(folder)
    traces = {"before": trace(before), "after": trace(after)}
    index = {"format": 1, "facts": {"labels": ["output 3"]}, "traces": traces}
    (folder / "k/graphs.json").write_text(json.dumps(index))
    fields = {**vars(report.failures[0]), "level": "graph", "id": "", **fields}
    fields["mismatches"][0].update(output=3, label="output 3")
    return Report(failures=[failure(**fields)])


def test_a_graphs_failure_shows_the_graph_before_and_after_the_pass(visit, tmp_path):
    saved(failing_graph(tmp_path, "2.0", "1.0", name="post_grad"), tmp_path)
    page = visit()
    assert page.locator(".marked").all_inner_texts() == [
        "mul = aten.mul(log, 2.0)",
        "mul = aten.mul(log, 1.0)",
    ]
    assert page.locator("canvas").count() == 1


def test_a_nan_failure_shows_one_graph_and_names_the_op_and_the_rounding(visit, tmp_path):
    fields = {"name": "not_finite", "culprit": "aten.log", "ops": ["aten.log"]}
    saved(failing_graph(tmp_path, "2.0", "2.0", **fields, details={"is_legal": True}), tmp_path)
    page = visit()
    assert page.locator(".listing").count() == 1
    assert page.locator(".marked").all_inner_texts() == ["log = aten.log(x)"]
    assert "made by aten.log; a legal rounding causes it" in page.inner_text(".finding")


@pytest.mark.parametrize(
    ("kind", "badge", "said"),
    [
        (FailureKind.HANDWRITTEN, "your kernel", "hand-written kernel differs from its reference"),
        (FailureKind.RACE, "race", "has a race"),
        (FailureKind.STRAY_ACCESS, "stray access", "outside its own tensors"),
        (FailureKind.PROGRAM, "program", "program differs from its eager run"),
    ],
)
def test_each_kind_of_failure_has_its_own_title(visit, tmp_path, kind, badge, said):
    finding = Finding(kind=kind, name="norm", place=Place("m.py:4"))
    saved(Report(failures=[finding.as_failure()]), tmp_path)
    page = visit()
    assert said in page.inner_text(".finding") and "norm at m.py:4" in page.inner_text(".finding")
    assert page.inner_text(".badge") == badge


def test_markup_in_names_paths_and_code_stays_text(visit, tmp_path):
    report = failing_run(tmp_path / "<i id=injected>", MARKUP, MARKUP)
    fields = dict.fromkeys(("source", "graph"), MARKUP)
    nan = first_nan(1, op=MARKUP)
    report.kernels[0] = kernel(**fields, ops=[MARKUP], skip_reasons={MARKUP: 1}, first_nan=nan)
    report.graphs = [GraphRecord(name=MARKUP, notes=[MARKUP])]
    report.environment = {"gpu": MARKUP}
    saved(report, tmp_path / "<i id=injected>")
    page = visit()
    assert page.locator("#injected").count() == 0
    for place in (".verdict", ".failure h3", ".marked", ".kernels tbody", "footer"):
        assert MARKUP in page.inner_text(place)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:40]), "is truncated"),
        (lambda path: path.symlink_to(path.rename(path.parents[2] / "moved")), "is outside"),
    ],
)
def test_the_page_says_what_it_could_not_show(visit, tmp_path, spoil, message):
    saved(failing_run(tmp_path / "run"), tmp_path / "run")
    spoil(tmp_path / "run/k/data_fail_1.pth")
    (tmp_path / "run/k/unit.json").write_text("[]")
    page = visit()
    code, heat_map = page.locator(".missing").all_inner_texts()
    assert "unit.json is not a kernel dump" in code
    assert message in heat_map
    assert "4 of 32 elements wrong" in page.inner_text(".failure")


def test_five_thousand_kernels(visit, tmp_path):
    kernels = [
        kernel(f"fused_{n}", passed=1, outputs=[output(error=n * 1e-10)]) for n in range(1, 5001)
    ]
    kernels[4320] = kernel("fused_4321", failed=1, outputs=[output(error=0.5)])
    kernels[76].first_nan = first_nan(1)
    saved(Report(kernels, failures=[failure("fused_4321")]), tmp_path)
    page = visit()
    names = page.locator("tbody .name")
    assert (page.locator("circle").count(), names.count()) == (5000, 100)
    assert "launch 40000 of fused_77, made by aten.log.default" in page.inner_text(".notes")
    page.click("circle.failed")
    assert page.inner_text(".chosen .name") == "fused_4321"
    page.click(".next")
    assert page.inner_text(".pager output") == "4,401 to 4,500 of 5,000"
    page.click("th[data-key=error]")
    assert names.all_inner_texts()[:2] == ["fused_4321", "fused_5000"]
    page.select_option(".show", "nan")
    assert names.all_inner_texts() == ["fused_77"]
    page.select_option(".show", "all")
    page.fill("input", "FUSED_4999")
    assert names.all_inner_texts() == ["fused_4999"]
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_the_newest_job_comes_first_and_the_others_can_be_chosen(visit, tmp_path):
    saved(Report(environment={"started": 2000}), tmp_path / "new")
    for rank in range(3):
        saved(of_rank(rank, fails=rank == 1), tmp_path / f"old{rank}")
    page = visit()
    assert page.inner_text("h1:visible") == "No kernel was checked"
    assert "2 runs, 1 with a mismatch" in page.inner_text("header")
    page.select_option("#runs", index=1)
    verdict = page.inner_text(".verdict:visible")
    assert "only on rank 1 of the 3 that checked it" in verdict
    assert "NO REPORT from rank 3" in verdict


@pytest.mark.parametrize(
    ("other", "conclusion", "said"),
    [
        (kernel("mul", passed=1), "verified", "Every checked launch agrees"),
        (skipped(Reason.MEMORY.text(MARKUP), "mul"), "partial", "Missing: kernel mul was never"),
        (skipped(UNDECIDED + MARKUP, "mul"), "undecided", "UNDECIDED kernel mul, 1 of 1 launch"),
    ],
    ids=["verified", "partial", "undecided"],
)
def test_the_page_opens_with_the_conclusion(visit, tmp_path, other, conclusion, said):
    saved(finished(kernel(passed=1), other), tmp_path)
    page = visit()
    assert page.inner_text(".conclusion") == f"Conclusion: {conclusion}"
    assert said in page.inner_text(".verdict")
    assert page.locator("#injected").count() == 0
    page.select_option(".show", "undecided")
    assert page.locator(".kernels .name").count() == (conclusion == "undecided")


def test_the_address_keeps_menu_title_and_content_together(visit, tmp_path):
    clean = finished(kernel(passed=1))
    clean.environment = {"started": 1000, "script": "eval.py"}
    saved(clean, tmp_path / "old")
    failing = failing_run(tmp_path / "new")
    failing.environment = {"started": 2000, "script": "train.py"}
    saved(failing, tmp_path / "new")
    page = visit()

    def shows(script, headline):
        page.get_by_role("heading", name=headline, exact=True).wait_for()
        chosen = page.inner_text("#runs option:checked")
        return all(script in text and headline in text for text in (chosen, page.title()))

    page.select_option("#runs", index=1)
    assert shows("eval.py", "No mismatch found")
    page.go_back()
    assert shows("train.py", "Mismatch found")
    page.go_forward()
    assert shows("eval.py", "No mismatch found")
    page.reload()
    assert shows("eval.py", "No mismatch found")
    page.goto(page.url.partition("#")[0] + page.get_attribute(".finding a", "href"))
    assert shows("train.py", "Mismatch found")


def test_a_failure_starts_with_commands_to_copy_and_lists_its_later_launches(visit, tmp_path):
    report = failing_run(tmp_path / "run")
    report.failures[0].details["fallback"] = True
    report.failures.append(dataclasses.replace(report.failures[0], invocation=7))
    saved(report, tmp_path / "run")
    page = visit()
    replay, fallback = page.locator(".failure .command code").all_inner_texts()
    assert replay == f"python {tmp_path}/run/k/replay.py data_fail_1.pth"
    assert fallback.startswith("ACCCHECK_FALLBACK=relu_0")
    page.click(".failure .copy")
    page.press("input", "Control+V")
    assert page.input_value("input") == replay
    assert "launch 7" in page.inner_text(".facts")


def test_tiles_show_a_graphs_failure_and_do_not_count_skips_as_checks(visit, tmp_path):
    graph = GraphRecord(name="g", failed=1, skipped=2, skip_reasons={"why": 2})
    saved(Report(graphs=[graph], failures=[failure("post_grad", level="graph")]), tmp_path)
    page = visit()
    assert page.locator(".tile").all_inner_texts() == [
        "None\nlaunches of generated kernels",
        "1\nwhole-graph check failed",
        "2\nwhole-graph checks skipped",
    ]
    assert page.locator(".tile .failed").count() == 1


def test_the_plot_works_from_the_keyboard_and_search_finds_dtypes(visit, tmp_path):
    half = kernel(
        "half", passed=1, outputs=[output(dtype="bfloat16")], source="/deep" * 20 + "/m.py:3"
    )
    saved(finished(kernel("full", passed=1, outputs=[output()]), half), tmp_path)
    page = visit()
    for key in ("ArrowRight", "ArrowRight", "Enter"):
        page.press(".plot", key)
    assert page.inner_text(".chosen .name") == "half"
    assert page.inner_text(".chosen .muted").startswith("…/deep/m.py:3")
    page.fill("input", "bfloat16")
    assert page.locator("tbody .name").all_inner_texts() == ["half"]


def test_a_mask_is_counted_and_each_output_says_why_it_passed(visit, tmp_path):
    mask = output(dtype="bool", elements=4096, error=1.0, differing=3, outcome="rounding")
    values = output(dtype="bfloat16", error=0.9, differing=8, outcome="rounding")
    same = output(error=0.0, differing=0, outcome="equal")
    wrong = mask | {"differing": 2000, "outcome": "wrong"}
    dropout = kernel("dropout", passed=1, outputs=[mask, values, same])
    saved(Report([dropout, kernel("broken", failed=1, outputs=[same] * 20 + [wrong])]), tmp_path)
    page = visit()
    first, second = page.locator(".kernels tbody tr").all()
    assert first.locator(".error div").all_inner_texts() == ["3 of 4,096", "0.9", "exact"]
    assert first.locator(".why div").all_inner_texts() == [
        *("tipped by rounding", "within rounding", "equals eager")
    ]
    assert second.locator(".wrong").all_inner_texts() == ["2,000 of 4,096", "wrong"]

    def height_of(selector):
        box = page.locator(selector).bounding_box()
        return pytest.approx(box["y"] + box["height"] / 2, abs=3)

    assert height_of("circle.passed").expected == height_of(".plot text:text-is('tipped choice')")
    assert height_of("circle.failed").expected == height_of(".plot text:text-is('1') >> nth=0")


def test_sorting_searching_and_paging_return_the_table_to_its_top(visit, tmp_path):
    saved(finished(*(kernel(f"fused_{n}", passed=1) for n in range(300))), tmp_path)
    page = visit()
    table = page.locator(".scroll")
    for action in (
        lambda: page.click(".next"),
        lambda: page.click("th[data-key=name]"),
        lambda: page.fill("input", "fused"),
    ):
        assert table.evaluate("table => { table.scrollTop = 900; return table.scrollTop }") == 900
        action()
        assert table.evaluate("table => table.scrollTop") == 0


def test_after_back_the_filter_and_the_rows_agree(visit, tmp_path):
    saved(failing_run(tmp_path), tmp_path)
    page = visit()

    def agree():
        filtered = page.input_value(".show") == "failed", page.input_value("input") == "relu"
        return page.locator("tbody .name").count() == (1 if any(filtered) else 2)

    page.click(".finding a")
    page.select_option(".show", "failed")
    page.fill("input", "relu")
    page.go_back()
    assert agree()
    page.goto("about:blank")
    page.go_back()
    assert agree()


def two_runs(folder):
    for name, started in (("relu_0", 1000), ("gelu_1", 2000)):
        report = failing_run(folder / name, name)
        report.environment = {"started": started}
        saved(report, folder / name)


def test_the_run_menu_names_each_culprit_and_keeps_the_focus(visit, tmp_path):
    two_runs(tmp_path)
    page = visit()
    newer, older = page.locator("#runs option").all_inner_texts()
    assert newer.endswith("Mismatch found: gelu_1") and older.endswith("Mismatch found: relu_0")
    page.focus("#runs")
    for key, name in (("ArrowDown", "relu_0"), ("ArrowUp", "gelu_1")):
        page.keyboard.press(key)
        page.locator(".finding:visible", has_text=name).wait_for(timeout=5000)
        assert page.evaluate("document.activeElement.id") == "runs"


def test_a_link_outlives_other_runs_and_an_unknown_one_says_so(visit, tmp_path):
    two_runs(tmp_path)
    page = visit()
    newer, older = (link.get_attribute("href") for link in page.locator(".finding a").all())
    shutil.rmtree(tmp_path / "relu_0")
    address = visit().url
    page.goto(address + newer)
    assert page.inner_text(".failure:target h3") == "gelu_1" and page.is_hidden("#lost")
    page.goto(address + older)
    page.wait_for_selector("#lost")
    assert page.locator("article:visible").count() == 0
    page.click("#lost a")
    assert page.inner_text("h1:visible") == "Mismatch found"


def test_the_tiles_of_a_partial_run_show_what_is_missing(visit, tmp_path):
    graphs = [GraphRecord(name="forward", compared=False, gap="it has effects")]
    saved(finished(kernel(passed=5), graphs=graphs), tmp_path)
    page = visit()
    assert page.locator(".tile:has(.partial)").all_inner_texts() == [
        "1 gap\nin what was checked",
        "0 of 1\ngraphs compared with eager in full",
    ]
    assert "%" not in page.inner_text(".tiles") and "skipped" not in page.inner_text(".tiles")


@pytest.mark.parametrize("is_program", [True, False], ids=["today's report", "an older one"])
def test_a_programs_failure_is_no_failed_graph(visit, tmp_path, is_program):
    record = GraphRecord(name="the program", failed=1, is_program=is_program)
    saved(Report(graphs=[record], failures=[failure("step", level="program")]), tmp_path)
    tiles = visit().inner_text(".tiles")
    assert "1\ncall differed from the eager run" in tiles and "graph" not in tiles


def test_the_copied_replay_command_runs_from_another_folder(visit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bug = {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}
    with acccheck.checking(dir="the job's runs", stages=False):
        torch.compile(torch.relu, options=bug)(torch.arange(-4.0, 4.0))
    page = visit(".")
    page.click(".failure .copy")
    page.press("input", "Control+V")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    done = subprocess.run(
        page.input_value("input"), shell=True, cwd=elsewhere, capture_output=True, text=True
    )
    assert done.returncode == 1 and "Mismatched: " in done.stdout, done.stderr


def test_the_page_of_a_run_without_dumps_needs_no_torch(tmp_path):
    saved(finished(kernel(passed=1, outputs=[output()])), tmp_path)
    script = """
import argparse, sys
from acccheck.cli import report
report.add_arguments(parser := argparse.ArgumentParser())
exit(report.run(parser.parse_args()) or "torch" in sys.modules)
"""
    done = python("-c", script, tmp_path, "--html")
    assert done.returncode == 0 and (tmp_path / "report.html").exists(), done.stderr


@pytest.mark.parametrize("sample", ["cpp", "triton"])
def test_a_report_from_before_outputs_had_outcomes(visit, tmp_path, sample):
    samples = Path(__file__).parents[2] / "formats/format_1"
    shutil.copytree(samples / sample, tmp_path / "run")
    page = visit()
    assert "A kernel computes wrong values" in page.inner_text(".finding")
    assert page.locator("canvas").count() == page.locator(".failure").count()
    assert page.locator("circle.failed").count() == 1


@pytest.mark.parametrize(("tried", "said"), [(True, "all of it"), (False, "a part of it")])
def test_the_workaround_says_whether_it_covers_every_failure(visit, tmp_path, tried, said):
    failures = [failure("a", details={"fallback": True}), failure("b", details={"fallback": tried})]
    saved(Report(failures=failures), tmp_path)
    assert visit().inner_text(".verdict .command span") == f"Workaround for {said}"


def test_a_kernel_outside_any_graph_is_not_said_to_be_free_of_nans(visit, tmp_path):
    measured = kernel(passed=1, judged=1, measured=1, outputs=[output()])
    saved(
        finished(kernel("first", passed=1), measured, kernel("own", graph="", passed=1)), tmp_path
    )
    assert "leaving aside 1 kernel that could not be measured" in visit().inner_text(".notes")
