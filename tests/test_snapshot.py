import os
from unittest import mock

import pytest
import torch
import torch.utils.serialization
from hypothesis import given, settings
from hypothesis import strategies as st

from acccheck import snapshot
from acccheck.base.copies import copy_values
from acccheck.base.errors import InputError
from acccheck.snapshot import Snapshot

DTYPES = [torch.bool, torch.uint8, torch.int64, torch.float8_e4m3fn, torch.bfloat16]
DTYPES += [torch.float32, torch.float64, torch.complex64]


@st.composite
def views(draw):
    """Tensors of any dtype and strides, on two blocks of memory."""
    blocks = [torch.randint(2, (4096,), dtype=torch.uint8) for _ in range(2)]
    tensors = []
    for _ in range(draw(st.integers(1, 4))):
        shape = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 20)), max_size=3))
        block = blocks[draw(st.integers(0, 1))].view(draw(st.sampled_from(DTYPES)))
        size, stride = zip(*shape, strict=True) if shape else ((), ())
        tensor = block.as_strided(size, stride, draw(st.integers(0, 200)))
        if tensor.is_complex() and draw(st.booleans()):
            tensor = tensor.conj().imag if draw(st.booleans()) else tensor.conj()
        tensors.append(tensor)
    return tensors


def bits(tensor):
    flat = tensor.resolve_conj().resolve_neg().flatten()
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()


def layout(tensors):
    """Everything that a kernel could notice, addresses relative to one another included."""
    first = {}
    for tensor in tensors:
        if tensor.numel():
            base = first.setdefault(tensor.untyped_storage().data_ptr(), (len(first), tensor))
            yield base[0], tensor.data_ptr() - base[1].data_ptr(), tensor.data_ptr() % 64
        yield tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg(), tensor.is_conj()
        yield bits(tensor)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(views())
def test_a_round_trip_keeps_values_strides_alignment_and_aliasing(tmp_path_factory, tensors):
    path = tmp_path_factory.getbasetemp() / "round_trip.pth"
    arguments = {f"t{i}": tensor for i, tensor in enumerate(tensors)}
    Snapshot("kernel", 3, {**arguments, "s0": 7}, actual=tuple(tensors)).save(path)
    loaded = Snapshot.load(path)
    *copies, number = loaded.arguments_on("cpu").values()
    assert (loaded.name, loaded.invocation, number) == ("kernel", 3, 7)
    assert list(layout(copies)) == list(layout(tensors)) == list(layout(copy_values(tensors)))
    assert list(map(bits, loaded.actual)) == list(map(bits, tensors))


def test_a_slice_of_a_large_storage_is_saved_without_the_rest(tmp_path):
    Snapshot("kernel", 1, {"x": torch.zeros(10**7)[5000:5010]}).save(tmp_path / "data.pth")
    assert (tmp_path / "data.pth").stat().st_size < 200_000


@pytest.mark.parametrize("mapped", [False, True])
def test_an_output_is_stored_once_and_nothing_is_copied_to_save_it(tmp_path, mapped):
    x, path = torch.randn(300, 500).bfloat16(), tmp_path / "data.pth"
    out = x * 2
    saved = Snapshot("k", 1, {"x": x, "out": out}, (out.t(),), (x + 1,), fresh=frozenset({"out"}))
    with torch.profiler.profile(profile_memory=True) as profile:
        saved.save(path)
    assert max((event.cpu_memory_usage for event in profile.events()), default=0) < x.nbytes / 10
    assert saved.size == 3 * x.nbytes < path.stat().st_size < 3.1 * x.nbytes
    assert torch.equal(torch.load(path, weights_only=True)["actual"][0], out.t())
    with mock.patch.object(snapshot, "_MAX_READ_BYTES", 0 if mapped else 2**30):
        loaded = Snapshot.load(path)
    arguments = loaded.arguments_on("cpu")
    assert arguments["out"].isnan().all() and torch.equal(arguments["x"], x)
    assert torch.equal(loaded.actual[0], out.t()) and torch.equal(loaded.expected[0], x + 1)


def test_a_snapshot_saved_without_crcs_loads(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        Snapshot("kernel", 1, {"x": torch.ones(99)}).save(tmp_path / "data.pth")
    assert Snapshot.load(tmp_path / "data.pth").arguments["x"].sum() == 99


def test_no_flipped_byte_changes_what_is_loaded(tmp_path):
    path, x = tmp_path / "data.pth", torch.arange(40.0)
    Snapshot("kernel", 1, {"x": x}).save(path)
    whole, refused = path.read_bytes(), 0
    for at in range(0, len(whole), 3):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x84]) + whole[at + 1 :])
        try:
            loaded = Snapshot.load(path)
        except InputError:
            refused += 1
        else:
            assert (loaded.name, loaded.invocation) == ("kernel", 1)
            assert torch.equal(loaded.arguments["x"], x)
    assert refused > x.nbytes / 3


def test_arguments_that_were_on_a_device_go_back_to_one(tmp_path):
    arguments = {"x": torch.ones(2), "step": torch.ones(())}
    Snapshot("kernel", 1, arguments, on_cpu=frozenset({"step"})).save(tmp_path / "data.pth")
    assert Snapshot.load(tmp_path / "data.pth").on_cpu == {"step"}


class Hostile:
    def __reduce__(self):
        return os.getpid, ()


def rewritten(path, **changes):
    torch.save({**torch.load(path, weights_only=True), **changes}, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "cannot read"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: torch.save({"weight": torch.ones(2)}, path), "not a snapshot"),
        (lambda path: torch.save([Hostile()], path), "not a snapshot"),
        (lambda path: rewritten(path, format=2), "upgrade acccheck"),
        (lambda path: rewritten(path, memory=[]), "damaged"),
        (lambda path: rewritten(path, memory=[torch.zeros(3, dtype=torch.uint8)]), "beyond"),
    ],
)
def test_a_bad_file_gets_a_message_with_its_name(tmp_path, damage, message):
    path = tmp_path / "data.pth"
    Snapshot("kernel", 1, {"x": torch.ones(99)}).save(path)
    damage(path)
    with pytest.raises(InputError, match=message) as error:
        Snapshot.load(path)
    assert str(path) in str(error.value)


def test_an_oversized_file_is_refused_unread(tmp_path):
    Snapshot("kernel", 1, {"x": torch.ones(999)}).save(tmp_path / "data.pth")
    with (
        mock.patch.object(snapshot, "MAX_BYTES", 1000),
        mock.patch("torch.load", side_effect=AssertionError),
        pytest.raises(InputError, match="larger than a snapshot may be"),
    ):
        Snapshot.load(tmp_path / "data.pth")
