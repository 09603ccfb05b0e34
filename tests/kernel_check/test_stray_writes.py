import pytest
import torch

from acccheck.kernel_check.stray_writes import BufferChecksums, Clobbered
from acccheck.plan import LaunchStep

MAKE = LaunchStep(0, fresh=(0,), makes=((0, "waiting", 2),))
OTHER = LaunchStep(0, fresh=(0,))
READ = LaunchStep(0, reads=((0, "waiting", 2),))


def launch(checksums, index, step, tensor, kernel=lambda: None):
    found = checksums.before(index, step, [tensor])
    kernel()
    found += checksums.after(index)
    checksums.record(index, step, [tensor])
    return found


def with_waiting(value):
    checksums = BufferChecksums()
    assert not launch(checksums, 0, MAKE, value)
    return checksums


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8, torch.int64])
def test_a_stray_store_is_laid_at_the_launch_that_made_it_and_told_once(dtype):
    value = torch.ones(8, dtype=dtype)[1:]
    checksums = with_waiting(value)
    found = launch(checksums, 1, OTHER, torch.empty(3), lambda: value[-1].zero_())
    assert found == [Clobbered("waiting", 0, range(1, 2))]
    assert not launch(checksums, 2, READ, value)


def test_a_value_too_large_to_watch_is_verified_before_it_is_read():
    value = torch.ones(2**19)
    checksums = with_waiting(value)
    assert not launch(checksums, 1, OTHER, torch.empty(3), lambda: value[5].zero_())
    assert launch(checksums, 2, READ, value) == [Clobbered("waiting", 0, range(1, 2))]


def test_a_buffer_reused_while_it_is_needed_is_found_whatever_its_size():
    value = torch.ones(2**19)
    assert launch(with_waiting(value), 1, OTHER, value, value.zero_)


def test_a_mutation_is_no_clobbering():
    value = torch.ones(8)
    checksums = with_waiting(value)
    assert not launch(checksums, 1, LaunchStep(0, updated=(0,)), value[2:], value.zero_)
    assert not launch(checksums, 2, READ, value)


def test_memory_is_free_after_its_last_reader():
    value = torch.ones(8)
    checksums = with_waiting(value)
    assert not launch(checksums, 2, READ, value)
    assert not launch(checksums, 3, OTHER, value, value.zero_)
