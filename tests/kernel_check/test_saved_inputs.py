import torch

from acccheck.base.copies import storage_key
from acccheck.kernel_check.saved_inputs import SavedInputs
from acccheck.plan import Variable


def kept_after_write(written, *values, **flags):
    keeper = SavedInputs()
    for value in values:
        keeper.keep("owner", Variable("x", 0, 0, **flags), value)
    keeper.protect([written], "writer")
    written.fill_(-1)
    kept = keeper.release("owner")
    assert not keeper
    return kept


def test_a_value_is_copied_only_when_a_write_would_hit_it():
    memory = torch.arange(8.0)
    apart = memory[:4]
    (kept,) = kept_after_write(memory[4:], apart)
    assert kept.value is apart
    (kept,) = kept_after_write(memory[3:], apart)
    assert (kept.value.tolist(), kept.overwriter) == ([0, 1, 2, 3], "writer")


def test_copies_alias_as_the_originals_do():
    memory = torch.arange(12.0).view(3, 4)
    row, column, last = kept_after_write(memory[0], memory[0], memory[:, 1], memory[2])
    assert column.value.tolist() == [1, 5, 9]
    assert column.value.stride() == (4,)
    assert storage_key(row.value) == storage_key(column.value) != storage_key(memory)
    assert [item.overwriter for item in (row, column, last)] == ["writer", "writer", ""]


def test_a_lone_copy_keeps_its_strides_alignment_and_sign_bit():
    memory = torch.arange(40.0)
    for value in (memory[::2], memory[3:], torch._neg_view(memory), memory[:1].expand(5)):
        expected = value.clone()
        (kept,) = kept_after_write(memory, value)
        assert torch.equal(kept.value, expected)
        assert (kept.value.stride(), kept.value.is_neg()) == (value.stride(), value.is_neg())
        assert kept.value.data_ptr() % 64 == value.data_ptr() % 64
        memory.copy_(torch.arange(40.0))


def test_what_is_read_beyond_its_view_keeps_its_whole_storage():
    memory = torch.arange(8.0)
    (kept,) = kept_after_write(memory[4:], memory[:2], whole_storage=True)
    assert kept.value.as_strided((8,), (1,)).tolist() == list(range(8))


def test_fresh_outputs_and_numbers_are_never_copied():
    output = torch.zeros(4)
    assert kept_after_write(output, output, fresh=True)[0].value is output
    assert kept_after_write(output, 7)[0].value == 7
