"""pytest, run on small projects. Only the last test compiles; the others act out launches."""

import textwrap
from xml.etree import ElementTree

import pytest

from tests.harness import python, reports_below

ACTING = """
import pytest
from acccheck.session import activation
from acccheck.report.records import Failure, KernelRecord

def launch(name, outcome):
    session = activation.current()
    record = session.kernel(KernelRecord(name=name, backend="triton", id=name, graph="g"))
    setattr(record, outcome, getattr(record, outcome) + 1)
    if outcome == "failed" and record.failed == 1:
        session.publish(Failure("kernel", name, 1, f"{name} is wrong", name, "g"), log=())
    elif outcome == "failed":
        session.repeat(next(f for f in session.report.failures if f.id == name))
"""


@pytest.fixture
def run(tmp_path):
    """Gives the process, and for each test its outcome and the text that goes with it."""

    def run_pytest(tests, *args, preamble=ACTING, **environment):
        (tmp_path / "test_it.py").write_text(preamble + textwrap.dedent(tests))
        command = ["-m", "pytest", "-p", "no:hypothesispytest", "--junitxml=out.xml", *args]
        process = python(*command, cwd=tmp_path, ACCCHECK_DIR="debug", **environment)
        results = tmp_path / "out.xml"
        cases = ElementTree.parse(results).iter("testcase") if results.exists() else ()
        return process, {
            case.get("name"): f"{case[0].tag}: {case[0].text}" if len(case) else "passed"
            for case in cases
        }

    return run_pytest


def test_without_the_flag_nothing_is_loaded(run):
    tests = """
        def test_it():
            ours = {name for name in sys.modules if name.startswith(("acccheck", "torch"))}
            assert ours - {"acccheck.base"} == {
                "acccheck", "acccheck.pytest_plugin"
            }
    """
    process, results = run(tests, preamble="import sys\n")
    assert results == {"test_it": "passed"}
    assert "= acccheck =" not in process.stdout


def test_which_test_owns_a_failure(run):
    tests = """
        import unittest

        @pytest.fixture
        def bad_setup(): launch("setup", "failed")
        @pytest.fixture
        def bad_teardown(): yield; launch("teardown", "failed")

        def test_first(): launch("a", "failed")
        def test_clean(): launch("a", "passed")
        def test_repeat(): launch("a", "failed")
        def test_setup(bad_setup): pass
        def test_teardown(bad_teardown): pass
        def test_own(): launch("own", "failed"); assert 1 == 2
        def test_skips(): launch("b", "failed"); pytest.skip()
        @pytest.mark.xfail(strict=True)
        def test_expected(): launch("c", "failed")
        class TestCase(unittest.TestCase):
            def test_method(self): launch("d", "failed")
        def test_last(): pass
    """
    process, results = run(tests, "--acccheck", ACCCHECK_ON_FAIL="raise")
    assert process.returncode == 1
    assert results["test_clean"] == results["test_last"] == "passed"
    for test, name in {"first": "a", "setup": "setup", "skips": "b", "method": "d"}.items():
        assert results[f"test_{test}"].startswith(f"failure: {name} is wrong")
    assert "the log and the dump are from test_it.py::test_first" in results["test_repeat"]
    assert results["test_teardown"].startswith("error: teardown is wrong")
    assert results["test_expected"].startswith("skipped")
    assert "assert 1 == 2" in results["test_own"]
    assert "own is wrong" in process.stdout


def test_a_failure_while_importing_fails_the_run_and_no_test(run):
    process, results = run('launch("a", "failed")\ndef test_it(): pass', "--acccheck")
    assert (process.returncode, results) == (1, {"test_it": "passed"})
    assert "FAILED outside any test: a\na is wrong" in process.stdout


def test_known_failures(run, tmp_path):
    (tmp_path / "known.txt").write_bytes(b"\xef\xbb\xbfa-*  # reported\r\n\r\nfixed\r\n")
    (tmp_path / "pytest.ini").write_text("[pytest]\nacccheck_known_failures =\n  b[0]\n")
    tests = 'def test_it(): launch("a-12", "failed"); launch("b[0]", "failed")'
    flags = ["--acccheck", "--acccheck-known-failures=known.txt"]
    process, _ = run(tests, *flags, ACCCHECK_ON_FAIL="exit")
    assert process.returncode == 0
    assert "Known failure: a-12\nKnown failure: b[0]\n" in process.stdout
    assert "Listed as known, but did not fail: fixed\n" in process.stdout


THREE_OF_FOUR = 'def test_it(): [launch("a", o) for o in ("passed",) * 3 + ("skipped",)]'
UNCHECKED_GRAPH = """
def test_it():
    launch("a", "passed")
    activation.current().note("g", "skipped: NONE OF ITS KERNELS IS CHECKED: C++ wrapper")
"""


@pytest.mark.parametrize(
    ("tests", "minimum", "status"),
    [
        (THREE_OF_FOUR, "75", 0),
        (THREE_OF_FOUR, "75.1%", 1),
        ("def test_it(): pass", "1%", 1),
        (UNCHECKED_GRAPH, "50", 1),
    ],
    ids=["met", "missed", "nothing ran", "a graph went uncounted"],
)
def test_minimum_coverage(run, tests, minimum, status):
    process, _ = run(tests, "--acccheck", f"--acccheck-min-coverage={minimum}")
    assert process.returncode == status
    assert ("FAILED --acccheck-min-coverage" in process.stdout) == bool(status)


@pytest.mark.parametrize(
    ("args", "environment", "message"),
    [
        (["--acccheck-min-coverage=90"], {}, "needs --acccheck"),
        (["--acccheck", "--acccheck-min-coverage=0.9"], {}, "not a percentage such as 95%"),
        (["--acccheck", "--acccheck-known-failures=gone.txt"], {}, "gone.txt"),
        (["--acccheck"], {"ACCCHECK_BUDGET": "lots"}, "ACCCHECK_BUDGET='lots'"),
    ],
)
def test_bad_usage(run, args, environment, message):
    process, _ = run("", *args, **environment)
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert message in process.stderr


def test_xdist_workers_are_added_up(run, tmp_path):
    pytest.importorskip("xdist")
    tests = """
        def test_bad(): launch("a", "failed")
        def test_good(): launch("a", "passed"); launch("a", "skipped")
    """
    process, results = run(tests, "--acccheck", "-n2", "--acccheck-min-coverage=90")
    assert results["test_bad"].startswith("failure: a is wrong")
    assert results["test_good"] == "passed"
    assert "FAILED --acccheck-min-coverage=90%: 66.6% of kernel launches" in process.stdout
    assert len(reports_below(tmp_path)) == process.stdout.count("  report: ") == 2


def test_real_kernels_and_graphs(run):
    tests = """
        import pytest, torch

        @pytest.fixture(scope="module")
        def relu():
            bug = {"triton.inject_relu_bug_TESTING_ONLY": "accuracy"}
            compiled = torch.compile(lambda x: x.relu(), options=bug)
            compiled(torch.ones(4))
            return compiled

        def drop_negation(graph):
            for node in graph.find_nodes(op="call_function", target=torch.ops.aten.neg.default):
                node.replace_all_uses_with(node.args[0])

        wrong_pass = {"post_grad_custom_post_pass": drop_negation}
        negate = torch.compile(lambda x: -x * 3, options=wrong_pass)

        def test_fixture(relu): pass
        def test_clean(relu): torch.compile(lambda x: x * 3)(torch.ones(4))
        def test_repeat(relu): relu(torch.ones(4))
        def test_graph(): negate(torch.ones(4))
        def test_graph_again(): negate(torch.ones(4))
    """
    settings = {"ACCCHECK_INTERPRET": "1", "ACCCHECK_MAX_SNAPSHOTS": "1"}
    _, results = run(tests, "--acccheck", preamble="", **settings)
    assert results["test_clean"] == "passed"
    for test in ("test_fixture", "test_repeat"):
        assert results[test].startswith("failure: CHECK ACCURACY FAILED! Kernel: triton_poi")
    for test in ("test_graph", "test_graph_again"):
        assert results[test].startswith("failure: CHECK ACCURACY FAILED! Graph:")


UNVERIFIED = """
from acccheck.base.skips import Reason, SkipReason

def undecided(name):
    session = activation.current()
    record = session.kernel(KernelRecord(name=name, backend="triton", id=name, graph="g"))
    session.skip(record, SkipReason(Reason.UNDECIDED, "by up to 0.25"))

def skip_graph():
    session = activation.current()
    session.skip(session.graph("f#0/0"), SkipReason(Reason.GRAPH_EFFECTS, "user.attention"))
"""


def test_an_undecided_check_fails_its_test_unless_it_is_known(run):
    tests = """
        undecided("early")
        def test_first(): undecided("a")
        def test_clean(): launch("a", "passed")
        def test_repeat(): undecided("a")
        def test_known(): undecided("b")
    """
    flags = ["--acccheck", "-o", "acccheck_known_failures=b"]
    process, results = run(tests, *flags, preamble=ACTING + UNVERIFIED)
    assert results["test_clean"] == results["test_known"] == "passed"
    for test in ("test_first", "test_repeat"):
        assert results[test].startswith("failure: CHECK ACCURACY UNDECIDED! Kernel: a,")
        assert "by up to 0.25" in results[test]
    assert "FAILED outside any test: early" in process.stdout
    assert "Conclusion: undecided." in process.stdout


@pytest.mark.parametrize(
    ("flags", "strict", "red"),
    [([], "0", False), (["--acccheck-min-coverage=100%"], "0", True), ([], "1", True)],
    ids=["nothing demanded", "coverage", "strict"],
)
def test_a_graph_that_was_not_compared_fails_a_gate(run, flags, strict, red):
    tests = 'def test_it(): launch("a", "passed"); skip_graph()'
    process, results = run(
        tests, "--acccheck", *flags, preamble=ACTING + UNVERIFIED, ACCCHECK_STRICT=strict
    )
    assert (process.returncode, results["test_it"]) == (int(red), "passed")
    assert ("missing: graph f#0/0 was never compared" in results.get("coverage", "")) == red
    assert "0 of 1 graph compared with eager" in process.stdout
    assert "Conclusion: partial." in process.stdout
