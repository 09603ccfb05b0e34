import os
import signal
import threading
import time
import weakref

import pytest
import torch

from acccheck.base.isolation import (
    isolated,
    modes_are_plain,
    plain_modes,
    stop_if_abandoned,
    unobserved,
)


def test_the_callers_modes_are_off_inside_and_back_afterwards():
    with torch.autocast("cpu"), torch.device("meta"):
        assert not modes_are_plain()
        assert isolated(modes_are_plain)
        with plain_modes():
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).tolist() == [[2, 2], [2, 2]]
            assert not (torch.is_autocast_enabled("cpu") or torch.is_grad_enabled())
        assert torch.ones(1).is_meta and torch.is_autocast_enabled("cpu")


def test_a_copy_made_under_inference_mode_suits_autograd():
    with torch.inference_mode(), unobserved():
        assert not (torch.ones(1).is_inference() or torch.is_grad_enabled())


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, TimeoutError])
def test_an_interrupted_caller_stops_the_work_and_gets_its_own_exception(kind):
    def handler(*_):
        raise kind

    def work():
        time.sleep(0.05)  # until the caller waits
        os.kill(os.getpid(), signal.SIGUSR1)
        for _ in range(2000):
            stop_if_abandoned()
            time.sleep(0.01)
        finished.append(True)

    finished, before = [], signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(kind):
            isolated(lambda: isolated(work))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not finished
    assert isolated(lambda: isolated(stop_if_abandoned)) is None


def test_the_thread_lasts_and_keeps_nothing_of_its_work():
    tensor = torch.ones(2)
    gone = weakref.ref(tensor)
    threads = {isolated(lambda own=tensor: threading.current_thread()) for _ in range(3)}
    del tensor
    assert len(threads) == 1 and threading.current_thread() not in threads
    assert gone() is None
    threads.pop().join()
