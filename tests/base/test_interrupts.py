"""What a signal handler raises is told from any other error, whatever its class."""

import functools
import signal

import pytest

from acccheck.base.errors import ignoring
from acccheck.base.guard import guard
from acccheck.base.skips import Reason, Skip
from acccheck.dumps import RunFolder


def plain(number, frame):
    raise TimeoutError("too late")


def starred(*_):
    raise TimeoutError("too late")


def deletes_its_arguments(number, frame):
    del number, frame
    raise TimeoutError("too late")


def uninstalls_itself(number, frame):
    signal.signal(number, signal.SIG_IGN)
    starred()


class Timer:
    def __call__(self, number, frame):
        raise TimeoutError("too late")

    def method(self, number, frame):
        del number, frame
        raise TimeoutError("too late")


@pytest.fixture
def fire():
    def fire(handler=plain):
        signal.signal(signal.SIGUSR1, handler)
        signal.raise_signal(signal.SIGUSR1)

    before = signal.getsignal(signal.SIGUSR1)
    yield fire
    signal.signal(signal.SIGUSR1, before)


HANDLERS = [plain, starred, deletes_its_arguments, uninstalls_itself, Timer(), Timer().method]


@pytest.mark.parametrize("handler", [*HANDLERS, functools.partial(starred, "extra")])
def test_it_passes_every_kind_of_catching(fire, handler, tmp_path):
    for catching in (guard("testing"), ignoring(OSError), RunFolder(tmp_path, 0).writing()):
        with pytest.raises(TimeoutError, match="too late"), catching:
            fire(handler)


def test_it_is_found_behind_the_skip_that_it_was_taken_for(fire):
    def reference():
        try:
            fire()
        except OSError:
            raise Skip(Reason.NO_REFERENCE) from None

    with pytest.raises(TimeoutError), guard("testing"):
        reference()


def test_the_same_class_from_elsewhere_is_swallowed(fire):
    fire(lambda *_: None)
    reached = []
    with ignoring(OSError):
        reached.append("raising")
        raise TimeoutError
    assert reached == ["raising"]


def test_it_is_not_raised_again_while_the_program_handles_it(fire):
    """As in a job that evaluates once more after being told of its preemption."""
    try:
        fire()
    except TimeoutError:
        with guard("testing"):
            raise Skip(Reason.CAPTURE) from None
    else:
        pytest.fail("the handler did not run")
