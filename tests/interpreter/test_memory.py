"""Races between the programs of a launch, and the launches that only look like one."""

import pytest
import torch
import triton
import triton.language as tl

from acccheck import interpreter
from acccheck.base.errors import OutOfBoundsError
from acccheck.base.launch_watch import UNWRITTEN_BYTE, InterpretedLaunch, LaunchWatch
from tests.interpreter.launching import launch


@triton.jit
def copy_within(x, source, target):
    at = tl.program_id(0) * 4 + tl.arange(0, 4)
    value = tl.load(x + source + at)
    tl.store(x + target + at, value + 1)


@triton.jit
def store_one(x, step):
    tl.store(x, 7.0 + tl.program_id(0) * step)
    tl.store(x + 1 + tl.program_id(0), tl.load(x))


@triton.jit
def store_last(x):
    tl.store(x, tl.program_id(1))


@triton.jit
def sum_plainly(x):
    tl.store(x, tl.load(x) + 1)
    tl.atomic_add(x + 1, 1)


@triton.jit
def sum_atomically(x):
    tl.atomic_add(x, tl.load(x + 1 + tl.program_id(0)), sem="relaxed")


@triton.jit
def sum_under_a_lock(x, lock):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(x, tl.load(x) + 1)
    tl.atomic_xchg(lock, 0)


@triton.jit
def keep_the_rest(x):
    at = tl.arange(0, 4)
    mine = at == tl.program_id(0)
    tl.store(x + at, tl.load(x + at, mine) * 2, mine)


@triton.jit
def halves_of_a_word(x):
    half = x.to(tl.pointer_type(tl.int16)) + tl.program_id(0)
    tl.store(half, tl.load(half) + 1)


@triton.jit
def copy_over(x, y):
    tl.store(y + tl.program_id(0), tl.load(x + tl.program_id(0)))


def race_in(kernel, *, grid=(2,), scatters=False, **arguments):
    interpreter.install()
    watch = LaunchWatch(scatters=scatters)
    watch.start()
    interpreter.launch(kernel, grid, {"x": torch.arange(16.0), **arguments}, {})
    return watch.stop()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8])
@pytest.mark.parametrize(
    ("source", "target", "kinds"), [(2, 0, ["load", "store"]), (0, 2, ["store", "load"])]
)
def test_a_shift_in_place_races_in_either_direction(dtype, source, target, kinds):
    race = race_in(copy_within, x=torch.arange(16).to(dtype), source=source, target=target)
    assert (race.argument, race.element) == ("x", 4)
    assert [race.first.kind, race.second.kind] == kinds
    assert (race.first.program, race.second.program) == ((0, 0, 0), (1, 0, 0))
    assert "value = tl.load(x + source + at)" in str(race)
    assert "tl.store(x + target + at, value + 1)" in str(race)


@pytest.mark.parametrize(("source", "target"), [(0, 0), (0, 8), (8, 0)])
def test_programs_that_keep_to_their_own_elements_do_not_race(source, target):
    assert race_in(copy_within, source=source, target=target) is None
    assert race_in(keep_the_rest, grid=(4,)) is None
    assert race_in(halves_of_a_word) is None


def test_two_stores_race_only_if_they_differ_and_no_index_of_the_program_chose_them():
    race = race_in(store_one, step=2)
    assert (race.first.kind, race.second.kind, race.element) == ("load", "store", 0)
    assert race_in(store_one, step=0) is None
    race = race_in(store_last, grid=(1, 100))
    assert (race.first.kind, race.second.kind) == ("store", "store")
    assert race_in(store_last, grid=(1, 100), scatters=True) is None


def test_atomics_and_locks_are_no_race_but_excuse_nothing_before_them():
    assert race_in(sum_atomically) is None
    assert race_in(sum_under_a_lock, lock=torch.zeros(1, dtype=torch.int32)) is None
    assert race_in(sum_plainly)


def test_two_arguments_on_one_storage_race_unless_the_store_changes_nothing():
    x, zeros = torch.arange(16.0), torch.zeros(16)
    assert race_in(copy_over, x=x[1:], y=x)
    assert race_in(copy_over, x=zeros[1:], y=zeros) is None


@triton.jit
def load_either(x, y, out, at_x, at_y):
    i = tl.arange(0, 2)
    tl.store(out + i, tl.load(tl.where(i == 0, x + at_x, y + at_y)))


def test_a_stray_access_names_its_own_pointer_wherever_it_lands():
    x, y, out = torch.arange(4.0), torch.arange(4.0) + 10, torch.zeros(2)
    launch(load_either, x, y, out, 3, 0)
    assert out.tolist() == [3, 10]
    into_y = (y.data_ptr() - x.data_ptr()) // 4
    with pytest.raises(OutOfBoundsError, match=r"of x, at .*tl.where\(i == 0"):
        launch(load_either, x, y, out, into_y, 0)
    with pytest.raises(OutOfBoundsError, match="8 bytes before the start of y,"):
        launch(load_either, x, y, out, 0, -2)


@triton.jit
def through_a_table(table, x, out):
    tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))
    tl.store(table, x.to(tl.int64))


def test_pointers_and_integers_convert_to_each_other():
    elsewhere, x, out = torch.tensor([5.0]), torch.zeros(4)[1:], torch.zeros(1)
    table = torch.tensor([elsewhere.data_ptr()])
    launch(through_a_table, table, x, out)
    assert (out.item(), table.item()) == (5, x.data_ptr())


@triton.jit
def gather_rows(x, out, stride, rows, WIDE: tl.constexpr):
    row = tl.arange(0, 4)
    offset = row.to(tl.int64) * stride if WIDE else (row * stride).to(tl.int64)
    tl.store(out + row, tl.load(x + offset, row < rows, 0))


def test_an_offset_that_wraps_is_found_even_inside_the_storage():
    x = torch.empty(2**32 + 1, dtype=torch.int8).as_strided((3,), (2**30,), 2**31)
    x.copy_(torch.tensor([1, 2, 3]))
    out = torch.zeros(4, dtype=torch.int8)
    launch(gather_rows, x, out, 2**30, 3, WIDE=True)
    assert out.tolist() == [1, 2, 3, 0]
    launch(gather_rows, x, out, 2**30, 2, WIDE=False)  # only lanes that are masked off wrap
    with pytest.raises(OutOfBoundsError, match=r"before x, since a 32-bit .*: offset = row"):
        launch(gather_rows, x, out, 2**30, 3, WIDE=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_watch_sees_launches_stores_and_unwritten_memory(dtype):
    x, y = torch.ones(2, dtype=dtype), torch.zeros(2, dtype=dtype)
    x.view(torch.uint8)[x.element_size() :] = UNWRITTEN_BYTE
    with LaunchWatch() as watch:
        with LaunchWatch() as inner:
            launch(gather_rows, x, y.repeat(2), 1, 1, WIDE=True)
        launch(copy_over, x, y, grid=(2,))
    assert inner.unwritten_read is None
    assert inner.launches == [InterpretedLaunch("gather_rows", (1, 1, 1), {"WIDE": True})]
    assert [each.kernel for each in watch.launches] == ["copy_over"]
    assert (watch.unwritten_read.argument, watch.unwritten_read.access.program) == ("x", (1, 0, 0))
    assert "tl.store(y + " in watch.last_store(y).place
    assert watch.last_store(x) is None


@triton.jit
def by_block_pointer(x, out, size):
    block = tl.make_block_ptr(x, (size,), (1,), (0,), (8,), (0,))
    tl.store(out + tl.arange(0, 8), tl.load(block, boundary_check=(0,), padding_option="zero"))


@triton.jit
def by_descriptor(x, out, size):
    tl.store(out + tl.arange(0, 8), tl.make_tensor_descriptor(x, [size], [1], [8]).load([0]))


@triton.jit
def by_hosts_descriptor(x, out, size):
    tl.store(out + tl.arange(0, 8), x.load([0]))


@pytest.mark.parametrize("kernel", [by_block_pointer, by_descriptor, by_hosts_descriptor])
def test_block_pointers_and_descriptors_are_held_to_their_storage(kernel):
    from triton.runtime import interpreter as stock
    from triton.tools.tensor_descriptor import TensorDescriptor

    if kernel is by_block_pointer and not hasattr(stock, "BlockPointerHandle"):
        pytest.skip("this Triton has no block pointers")

    def run(size):
        x, out = torch.ones(4), torch.empty(8)
        x = TensorDescriptor(x, [size], [1], [8]) if kernel is by_hosts_descriptor else x
        launch(kernel, x, out, size)
        return out.tolist()

    assert run(4) == [1] * 4 + [0] * 4
    with pytest.raises(OutOfBoundsError, match="past the end of x"):
        run(5)
