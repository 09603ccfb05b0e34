"""A damaged dump gives status 2 and one message, from every command. An edited one still runs."""

import shutil
from pathlib import Path

import pytest
import torch

from acccheck import cli
from acccheck.base import dump_files
from acccheck.base.errors import InputError
from acccheck.dumps import graph_dump, kernel_dump
from acccheck.replay.graph_replay import GraphDump
from tests.harness import python

SAMPLES = Path(__file__).parents[1] / "formats" / "format_1"


@pytest.fixture
def kernel(tmp_path):
    folder = shutil.copytree(SAMPLES / "triton/triton_poi_fused_mul_relu_t_0", tmp_path / "kernel")
    kernel_dump.write_dump(folder, kernel_dump.read(folder))
    return folder


@pytest.fixture
def graph(tmp_path):
    (folder := tmp_path / "graph").mkdir()
    graph_dump.write_dump(GraphDump.load(SAMPLES / "cpp/graph_graph_bug_1_0_post_grad"), folder)
    return folder


def empty(data):
    return b""


def halved(data):
    return data[: len(data) // 2]


def without_last_line(data):
    return b"".join(data.splitlines(keepends=True)[:-1])


def before(text):
    return lambda data: data[: data.index(text)]


def changed(old, new):
    return lambda data: data.replace(old, new, 1)


ANOTHER_NUMBER = changed(torch.tensor(-3.0).numpy().tobytes(), torch.tensor(3.0).numpy().tobytes())
EITHER = [
    ("replay.py", empty),
    ("replay.py", halved),
    ("replay.py", without_last_line),
    ("replay.py", lambda data: bytes(len(data))),
    ("replay_support/verdict/judge.py", empty),
    ("replay_support/snapshot.py", changed(b"== 0", b"== 1")),
    ("replay_support/checksums.json", halved),
]
OF_A_KERNEL = [*EITHER, ("unit.json", halved), ("unit.json", changed(b"relu", b"gelu"))]
OF_A_GRAPH = [
    *EITHER,
    ("graphs.json", halved),
    ("graphs.json", changed(b"aten.add", b"aten.sub")),
    ("eager.py", empty),
    ("after.py", before(b"    return")),
]


def damage(path, change):
    data = path.read_bytes()
    assert change(data) != data
    path.write_bytes(change(data))


def assert_refused(commands, folder, name, capfd):
    for command in commands:
        stages = ["--stages", "eager", "after"] if command == "compare" else []
        assert cli.main([command, str(folder), *stages]) == 2
        out, err = capfd.readouterr()
        assert not out and len(err.splitlines()) == 1 and str(folder / name) in err


@pytest.mark.parametrize(("name", "change"), OF_A_KERNEL)
def test_a_damaged_kernel_dump_is_refused(kernel, name, change, capfd):
    damage(kernel / name, change)
    assert_refused(["replay", "minimize", "stress"], kernel, name, capfd)


@pytest.mark.parametrize(("name", "change"), OF_A_GRAPH)
def test_a_damaged_graph_dump_is_refused(graph, name, change, capfd):
    damage(graph / name, change)
    assert_refused(["replay", "minimize", "compare"], graph, name, capfd)


def test_flipped_bytes_are_not_judged(kernel, graph, capfd):
    for folder, commands in ((kernel, ["minimize", "stress"]), (graph, ["replay", "compare"])):
        damage(folder / "data_fail_1.pth", ANOTHER_NUMBER)
        assert_refused(commands, folder, "data_fail_1.pth", capfd)


def test_a_dump_without_checksums_is_whole_until_it_is_damaged(kernel, capfd):
    (kernel / "replay_support/checksums.json").unlink()
    shutil.copy(SAMPLES / "triton/triton_poi_fused_mul_relu_t_0/unit.json", kernel)
    dump_files.require_whole(kernel)
    damage(kernel / "data_fail_1.pth", ANOTHER_NUMBER)
    assert_refused(["replay"], kernel, "data_fail_1.pth", capfd)
    damage(kernel / "replay_support/base/copies.py", empty)
    assert_refused(["replay"], kernel, "replay_support/base/copies.py", capfd)


def test_every_cut_of_a_script_is_found(graph):
    script = graph / "replay.py"
    text = script.read_text().rstrip()
    for length in range(len(text)):
        script.write_text(text[:length])
        with pytest.raises(InputError, match="cut short"):
            dump_files.require_whole(graph)


def test_edited_scripts_are_no_damage(kernel, graph):
    damage(kernel / "replay.py", changed(b"TOLERANCE = None", b"TOLERANCE = 'rtol=1'"))
    damage(graph / "after.py", changed(b"aten.add", b"aten.sub"))
    kernel_dump.name_suspects(kernel, ("relu",))
    dump_files.require_whole(kernel)
    dump_files.require_whole(graph)
    assert kernel_dump.read(kernel).suspects == ("relu",)


@pytest.mark.parametrize(
    ("name", "change"),
    [("replay.py", without_last_line), ("replay_support/verdict/judge.py", halved)],
)
def test_a_script_checks_its_own_folder(kernel, graph, name, change):
    for folder in (kernel, graph):
        damage(folder / name, change)
        done = python(folder / "replay.py")
        assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
        assert name in done.stderr
