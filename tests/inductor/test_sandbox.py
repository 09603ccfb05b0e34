import threading

import pytest
import torch
from torch._dynamo.utils import counters, preserve_rng_state
from torch._inductor import config

from acccheck.base.isolation import isolated
from acccheck.inductor.sandbox import is_unhooked, sandbox


def test_settings_and_counters_are_the_sandboxs_own():
    before = counters["testing"]["graphs"]
    with config.patch(freezing=True):
        with sandbox({"max_fusion_size": 3, "of_another_torch": 1}, {}):
            assert (config.max_fusion_size, config.freezing, is_unhooked()) == (3, False, True)
            counters["testing"]["graphs"] += 1
        assert config.freezing and config.max_fusion_size != 3 and not is_unhooked()
    assert counters["testing"]["graphs"] == before


def test_another_threads_random_numbers_are_not_rewound():
    drawn = []
    loader = threading.Thread(target=lambda: drawn.append(torch.rand(4)))
    torch.manual_seed(0)
    with sandbox({}, {}), preserve_rng_state():  # as AOTAutograd does
        loader.start()
        loader.join()
    drawn.append(torch.rand(4))
    torch.manual_seed(0)
    assert all(torch.equal(numbers, torch.rand(4)) for numbers in drawn)


def test_it_gives_up_on_a_compilation_that_waits_for_it():
    def compile_again():
        with sandbox({}, {}, wait_seconds=0.01):
            pytest.fail("two compilations at once")

    with sandbox({}, {}), pytest.raises(TimeoutError):
        isolated(compile_again)
