"""Checking that is switched on late, and read while the process lives, as in a notebook."""

from tests.harness import python

NOTEBOOK = """
import os, sys, types, torch, acccheck

after_cell = []
events = types.SimpleNamespace(register=lambda event, call: after_cell.append(call))
shell = types.SimpleNamespace(events=events)
sys.modules["IPython"] = types.SimpleNamespace(get_ipython=lambda: shell)

def cell(name, work):
    print(name, file=sys.stderr)
    work()
    for call in after_cell:
        call(None)

f, x = torch.compile(torch.sin), torch.ones(8)
cell("off", lambda: f(x))
cell("on", lambda: (os.environ.update(ACCCHECK="1"), f(x)))
cell("reset", lambda: (torch.compiler.reset(), f(x)))
first = acccheck.current_report()
f(x)
print(first.conclusion, first.kernels[0].passed, acccheck.current_report().kernels[0].passed)
"""


def test_a_late_switch_gets_a_notice_and_one_call_shows_the_report():
    run = python("-c", NOTEBOOK)
    assert run.stdout == "verified 1 2\n", run.stderr
    lines = [line for line in run.stderr.splitlines() if " torch/" not in line]  # torch's own log
    off, on, notice, reset, *summary = lines
    assert (off, on, reset) == ("off", "on", "reset") and "RUNS UNCHECKED" in notice
    assert len(summary) == 3 and summary[1].endswith("Conclusion: verified.")
