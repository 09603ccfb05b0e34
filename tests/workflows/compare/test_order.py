"""Comparisons of dumps that are written by hand, with no compilation."""

import csv
import json

import pytest
import torch

from acccheck.cli import main
from acccheck.graph_check.values import Catalogue, Node, StageValues, Store, ValueEntry

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))


def write(root, results, *, x=X, graph="f#0/0", run="run_1", ops=None, source="m.py:1", **fields):
    folder = root / run / f"values_{graph[0]}"
    folder.mkdir(parents=True)
    store = Store(folder)
    values = [store.put(ValueEntry("x", "input"), x)]
    for name, tensor in results.items():
        node = name.partition("[")[0]
        value = ValueEntry(name, "result", node, "op", source, users=(name,), **fields)
        values.append(store.put(value, tensor))
    nodes = tuple(map(Node, results, ops or results))
    Catalogue(graph, 1, nodes, (StageValues("generated_code", tuple(values)),)).save(folder)
    return folder


@pytest.fixture
def compare(tmp_path, capsys):
    def run(*options):
        paths = [tmp_path / "a", tmp_path / "b", "--output", tmp_path / "out"]
        status = main(["compare", *map(str, paths), *options])
        return status, "".join(capsys.readouterr())

    return run


def table(tmp_path, name="results.csv"):
    with (tmp_path / "out" / name).open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_first_divergence_and_its_worst_elements(tmp_path, compare):
    wrong = X.clone()
    wrong[1, 2] -= 3
    wrong[3, 0] += 2
    wrong[0, 0] += 1
    write(tmp_path / "a", {"p": X, "q": X, "r": X})
    write(tmp_path / "b", {"p": X * 1.000001, "q": wrong, "r": -X})
    status, text = compare("--topk", "2")
    assert status == 1 and "First divergence: q (graph f#0/0) at m.py:1" in text
    assert [row["status"] for row in table(tmp_path)] == ["PASS", "PASS", "FAIL", "FAIL"]
    top = table(tmp_path, "topk.csv")
    assert [row["node"] for row in top] == ["q", "q", "r", "r"]
    assert [row["position"] for row in top[:2]] == ["[1, 2]", "[3, 0]"]
    assert float(top[0]["second"]) == wrong[1, 2] < 0
    assert compare("--atol", "10")[0] == 0
    assert "First divergence: p" in compare("--rtol", "0", "--atol", "0")[1]


def test_a_dump_without_a_verdict_gives_the_place_and_claims_no_cause(tmp_path, compare):
    write(tmp_path / "a", {"p": X, "q": X})
    write(tmp_path / "b", {"p": X, "q": X * 1.000001})
    status, text = compare()
    assert status == 0 and "The bits first differ at q" in text and "No divergence" not in text
    assert "Whether rounding explains it is not known: in the first, an older acccheck" in text


def test_a_value_that_is_a_slice_of_another(tmp_path, compare):
    write(tmp_path / "a", {"p": X[:, 2:4], "q": X[:, :3] * 1.01, "r": X[:2].flip(1)})
    write(tmp_path / "b", {"p": X, "q": X, "r": X})
    assert compare()[0] == 1
    _, p, q, r = table(tmp_path)
    assert (p["status"], q["status"], r["status"]) == ("PASS", "FAIL", "SKIP")
    assert "the first is the slice [0:4, 2:4] of the second" in p["reason"]


def test_nodes_are_matched_through_other_names(tmp_path, compare):
    write(tmp_path / "a", {"p": X, "q": X * 2}, ops=["relu", "mul"])
    write(tmp_path / "b", {"q": X * 9, "s": X, "t": X * 2}, ops=["size", "relu", "mul"], graph="g")
    assert compare()[0] == 0
    assert [r["second_name"] for r in table(tmp_path) if r["status"] == "PASS"] == ["x", "s", "t"]


def test_a_gradient_that_is_only_noise_does_not_fail(tmp_path, compare):
    write(tmp_path / "a", {"p[0]": X, "p[1]": X * 1e-8, "p[2]": X * 1e-4}, backward=True)
    write(tmp_path / "b", {"p[0]": X, "p[1]": X * -2e-8, "p[2]": X * 2e-4}, backward=True)
    compare()
    assert [row["status"] for row in table(tmp_path)[1:]] == ["PASS", "SKIP", "FAIL"]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"x": -X}, "different inputs: x of graph f#0/0"),
        ({"x": X.flatten()[:5]}, "different inputs: x of graph f#0/0"),
        ({"ops": ["sin"]}, "different code"),
    ],
)
def test_dumps_that_do_not_correspond(tmp_path, compare, other, message):
    write(tmp_path / "a", {"p": X})
    write(tmp_path / "b", {"p": X}, **other)
    status, text = compare()
    assert status == 2 and message in text


def test_a_graph_of_one_dump_only_and_the_filter(tmp_path, compare):
    write(tmp_path / "a", {"p": X})
    write(tmp_path / "a", {"p": X}, graph="g#1/0")
    write(tmp_path / "b", {"p": X})
    status, text = compare()
    assert status == 2 and "graph g#1/0: it is only in the first dump" in text
    assert [row["status"] for row in table(tmp_path)] == ["PASS", "PASS", "SKIP", "SKIP"]
    assert compare("--graph", "f")[0] == compare("--graph", "!g*")[0] == 0
    assert "matches no graph" in compare("--graph", "h")[1]


def test_users_text_stays_text(tmp_path, compare):
    write(tmp_path / "a", {"p": X}, source="=1+1\n\x1b")
    write(tmp_path / "b", {"p": -X})
    assert "\x1b" not in compare()[1]
    assert table(tmp_path)[1]["source"] == table(tmp_path, "topk.csv")[0]["source"]
    assert table(tmp_path)[1]["source"] == "'=1+1\\n\\x1b"


def test_damage_and_newer_formats_are_named(tmp_path, compare):
    write(tmp_path / "a", {"p": X})
    folder = write(tmp_path / "b", {"p": X * 2})
    for file in (folder / "tensors").iterdir():
        file.write_bytes(file.read_bytes()[:100])
    status, text = compare()
    assert status == 2 and ".pth is damaged" in text and not list((tmp_path / "out").iterdir())
    (folder / "values.json").write_text(json.dumps({"format": 99}))
    assert "has format 99" in compare()[1]
    (folder / "values.json").write_text("[")
    assert "values.json is damaged" in compare()[1]
    (folder / "values.json").unlink()
    assert "ACCCHECK=dump" in compare()[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--stages", "eager", "fused"], "the stages are eager, pre_grad"),
        (["--stages", "eager", "code"], "no values at stage eager"),
        (["--rtol", "nan"], "--rtol must be"),
        (["--topk", "-1"], "--topk must be"),
    ],
)
def test_bad_options(tmp_path, compare, options, message):
    write(tmp_path / "a", {"p": X})
    write(tmp_path / "b", {"p": X})
    status, text = compare(*options)
    assert status == 2 and message in text
