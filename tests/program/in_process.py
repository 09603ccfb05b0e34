"""The runs of `--against-eager`, all in this process, so that torch is imported once."""

import contextlib
import traceback
from unittest import mock

import torch

import acccheck
from acccheck.program.recording import CallRecorder
from acccheck.program.runs import ProgramRuns
from acccheck.session import activation
from acccheck.settings import Settings


def record(program, request):
    """Runs the function as the command would run a script, and gives its exit status."""
    torch.compiler.reset()
    patched = (torch, "compile"), (torch.autograd, "_engine_run_backward")
    with contextlib.ExitStack() as stack:
        for owner, name in (*patched, (torch.library.Library, "impl")):
            stack.enter_context(mock.patch.object(owner, name, getattr(owner, name)))
        CallRecorder(request).install()
        program()


def against_eager(program, folder, *, checked=False):
    """The command's own report. With `checked`, the real run is checked, as under the command."""

    def execute(request, log, seconds):
        try:
            record(program, request)
        except Exception:
            log.write_text(traceback.format_exc())
            return 1
        return 0

    folder.mkdir(exist_ok=True)
    runs = ProgramRuns(folder, execute, None)
    request = runs.prepare()
    with acccheck.checking() if checked else contextlib.nullcontext() as real:
        record(program, request)
    settings = Settings.from_environment({"ACCCHECK": "1", "ACCCHECK_DIR": str(folder)})
    with activation.block(settings, quiet=True) as session:
        runs.report(session, real_run_failed=bool(checked and real.failures))
    return session.report


def calls_of(case):
    """A program that makes the calls of one of `tests/cases`."""

    def program():
        compiled = torch.compile(case.fn, **case.COMPILE)
        for args in case.inputs():
            results = torch.utils._pytree.tree_leaves(compiled(*args))
            if getattr(case, "BACKWARD", False):
                sum(result.sum() for result in results if result.requires_grad).backward()

    return program
