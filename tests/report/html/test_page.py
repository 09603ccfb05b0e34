"""The page in a real browser."""

import dataclasses
import json
import shutil

import pytest
import torch

from acccheck import plan
from acccheck.base import formats
from acccheck.base.skips import Reason
from acccheck.cli import main
from acccheck.dumps import kernel_dump
from acccheck.plan.definitions import Definition
from acccheck.report.records import GraphRecord
from acccheck.report.results import Report
from acccheck.snapshot import Snapshot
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

    def open_page():
        assert main(["report", str(tmp_path), "--html"]) in (0, 1, 2)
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
    assert page.inner_text(".tile") == "80%\ncoverage of 10 launches"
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


def test_a_graphs_failure_shows_the_graph_before_and_after_the_pass(visit, tmp_path):
    def trace(scale):
        step = {"op": "aten.mul.Tensor", "args": [{"ref": "x"}, {"float": scale}], "kwargs": {}}
        return {"steps": [{**step, "results": ["v0"], "origin": ["mul", "m.py:4", False]}]}

    report = failing_run(tmp_path)
    traces = {"before": trace("2.0"), "after": trace("1.0")}
    index = {"format": 1, "facts": {"labels": ["output 3"]}, "traces": traces}
    (tmp_path / "k/graphs.json").write_text(json.dumps(index))
    fields = {**vars(report.failures[0]), "level": "graph", "name": "post_grad", "id": ""}
    fields["mismatches"][0].update(output=3, label="output 3")
    saved(Report(failures=[failure(**fields)]), tmp_path)
    page = visit()
    assert page.locator(".marked").all_inner_texts() == [
        "v0 = aten.mul.Tensor(x, 2.0)",
        "v0 = aten.mul.Tensor(x, 1.0)",
    ]
    assert page.locator("canvas").count() == 1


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
        (skipped(UNDECIDED + MARKUP, "mul"), "undecided", "UNDECIDED kernel mul, 1 of 1 launches"),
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
    page.goto(page.url.partition("#")[0] + "#run-2-failure-1")
    assert shows("train.py", "Mismatch found")


def test_a_failure_starts_with_commands_to_copy_and_lists_its_later_launches(visit, tmp_path):
    report = failing_run(tmp_path / "run")
    report.failures.append(dataclasses.replace(report.failures[0], invocation=7))
    saved(report, tmp_path / "run")
    page = visit()
    replay, fallback = page.locator(".failure .command code").all_inner_texts()
    assert replay == "python run/k/replay.py data_fail_1.pth"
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
        "1\nwhole-graph checks failed",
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
