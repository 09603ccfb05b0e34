"""From ACCCHECK=dump to `acccheck compare`."""

import csv
import os
import shutil
import uuid
from pathlib import Path

import torch

import acccheck
from acccheck.cli import main
from acccheck.graphs.stage import Stage
from tests.backends import CUDA, INTERPRETER, on
from tests.graph_check.programs import replacing
from tests.harness import relu_bug, uncached

quickly = on(INTERPRETER, CUDA)
once = on(INTERPRETER)


def network(x, w):
    left, right = (x @ w).chunk(2, -1)
    active = (left * 2).relu()
    return torch.cat([active, right.sin()], -1).t() @ x


def new_folder():
    return Path(os.environ["ACCCHECK_DIR"]) / uuid.uuid4().hex


def step(backend, model, train=False):
    torch.manual_seed(0)
    x = torch.randn(5, 8, device=backend.device)
    w = torch.randn(8, 8, device=backend.device, requires_grad=train)
    result = model(x, w)
    return [result, *(torch.autograd.grad(result.square().sum(), w) if train else ())]


def dumped(backend, fn=network, *, train=False, settings=None, **compile):
    root = new_folder()
    with acccheck.checking(**{"mode": "dump", "dir": root, **(settings or {})}):
        step(backend, torch.compile(fn, **compile), train)
    return root


def compare(*arguments):
    output = new_folder()
    status = main(["compare", *map(str, arguments), "--output", str(output)])
    if not output.exists():
        return status, []
    with (output / "results.csv").open(newline="") as file:
        return status, list(csv.DictReader(file))


def with_status(rows, status, column="first_op", way="forward"):
    return [row[column] for row in rows if row["status"] == status and row["pass"] == way]


@quickly
def test_every_stage_agrees_with_eager_forward_and_backward(backend):
    root = dumped(backend, train=True)
    (graph,) = root.glob("run_*/values_*")
    moved = shutil.move(graph, new_folder())
    for stage in list(Stage)[1:]:
        status, rows = compare(moved, "--stages", "eager", stage.value)
        assert status == 0 and all(row["reason"] for row in rows)
        forward = with_status(rows, "PASS")
        assert {"aten.mm.default", "aten.split.Tensor", "aten.cat.default"} <= set(forward)
        assert "aten.mm.default" in with_status(rows, "PASS", way="backward")
        assert ("aten.mul.Tensor" in forward) == (stage is not Stage.CODE)


@once  # On CUDA the relu is fused into the cat, and has no value of its own.
def test_a_wrong_kernel_diverges_only_in_generated_code(backend):
    with relu_bug():
        root = dumped(backend)
    assert compare(root, "--stages", "eager", "post_grad")[0] == 0
    status, rows = compare(root, "--stages", "post_grad", "generated_code")
    assert status == 1 and with_status(rows, "FAIL")[0] == "aten.relu.default"


@once
def test_a_wrong_pass_diverges_at_its_stage_in_both_kinds_of_dump(backend):
    wrong_pass = replacing(torch.ops.aten.sin.default, torch.ops.aten.cos.default)
    for mode in ("dump", "check"):
        with uncached(), torch._inductor.config.patch(post_grad_custom_post_pass=wrong_pass):
            root = dumped(backend, settings={"mode": mode})
        assert compare(root, "--stages", "eager", "partitioner")[0] == 0
        status, rows = compare(root, "--stages", "partitioner", "post_grad")
        assert status == 1 and with_status(rows, "FAIL")[0] == "aten.sin.default"


@once
def test_two_runs_with_other_options(backend, capsys):
    plain = dumped(backend)
    status, rows = compare(plain, dumped(backend, dynamic=True, options={"max_fusion_size": 1}))
    assert status == 0 and "aten.relu.default" in with_status(rows, "PASS")
    with relu_bug():
        status, rows = compare(plain, dumped(backend))
    assert status == 1 and with_status(rows, "FAIL")[0] == "aten.relu.default"
    assert "Rounding does not explain it: the kernel is wrong" in capsys.readouterr().out


def rows_of(backend, fn, batch, dtype=torch.bfloat16, **compile):
    torch.manual_seed(0)
    x, w = (torch.randn(n, 32).to(backend.device, dtype) for n in (8, 32))
    torch.compiler.reset()
    with acccheck.checking(mode="dump", dir=(root := new_folder())) as report:
        torch.compile(fn, **compile)(x[-batch:].clone(), w)
    assert not report.failures
    return root


@quickly
def test_rounding_is_told_from_a_wrong_pass_that_is_within_the_tolerance(backend, capsys):
    def chain(x, w):
        return (x.sin() * 3 + 1).sigmoid() @ w

    def scaling(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
            node.update_arg(1, 3.15)

    plain = rows_of(backend, chain, 8)
    status, _ = compare(
        plain, rows_of(backend, chain, 2, options={"emulate_precision_casts": True})
    )
    said = capsys.readouterr().out
    if torch.__version__ >= (2, 13):
        assert "The bits first differ at sigmoid" in said and "Rounding explains it" in said
    assert status == 0
    with uncached(), torch._inductor.config.patch(post_grad_custom_post_pass=scaling):
        wrong = rows_of(backend, chain, 8)
    status, rows = compare(plain, wrong)
    said = capsys.readouterr().out
    assert status == 1 and not with_status(rows, "FAIL") and "Rounding explains" not in said
    assert "Wrong by more than rounding: in the second" in said and "stage post_grad" in said
    assert compare(plain, wrong, "--rtol", "0.1")[0] == 0


@once
def test_an_op_that_mixes_the_rows_of_a_batch_is_not_called_rounding(backend, capsys):
    def centred(x, w):
        return (x - x.mean(0) * 1e-5) @ w

    status, _ = compare(*(rows_of(backend, centred, batch, torch.float32) for batch in (8, 4)))
    said = capsys.readouterr().out
    assert status == 1 and "nor does the compiler" in said and "Rounding explains" not in said


@once
def test_values_are_found_in_a_fused_matmul(backend):
    def projections(x, w):
        parts = [torch.nn.functional.linear(x + i, w * (i + 1)) for i in range(5)]
        return [part.relu() for part in parts]

    fused = {"pre_grad_fusion_options": {"batch_linear": {}}}
    status, rows = compare(dumped(backend, projections, options=fused), "--stages", "eager", "code")
    found = [r for r in rows if r["status"] == "PASS" and r["first_op"] == "aten.mm.default"]
    assert status == 0 and [row["second_kernel"] for row in found] == ["extern_kernels.bmm"] * 5


@quickly
def test_dumping_changes_no_result_and_random_kernels_can_be_compared(backend):
    def noisy(x, w):
        return torch.nn.functional.dropout(x @ w) @ w

    torch.compiler.reset()
    expected, state = step(backend, torch.compile(noisy), True), torch.get_rng_state()
    with acccheck.checking(mode="dump", dir=(root := new_folder())):
        actual = step(backend, torch.compile(noisy), True)
    assert all(map(torch.equal, [*actual, torch.get_rng_state()], [*expected, state]))
    status, rows = compare(root, "--stages", "eager", "code")
    assert status == 0 and "output 0" in with_status(rows, "PASS", "node")
    status, rows = compare(root, dumped(backend, noisy, train=True))
    assert status == 0 and "output 0" in with_status(rows, "PASS", "node")


@once
def test_a_full_disk_is_said_and_never_reads_as_agreement(backend):
    status, rows = compare(dumped(backend, settings={"max_disk": 0}), "--stages", "eager", "code")
    assert status == 2 and {row["status"] for row in rows} == {"SKIP"}
    assert "ACCCHECK_MAX_DISK" in rows[0]["reason"]


@once
def test_sums_of_gradients_and_merged_matmuls_are_not_mistaken_for_other_values(backend):
    def residual(x, w):
        hidden = w.sin()
        hidden = torch.nn.functional.linear(hidden * hidden, w) + hidden
        return x @ ((hidden @ w).tanh() * hidden.cos())

    root = dumped(backend, residual, train=True)
    for stage in ("code", "post_grad", "aot"):
        status, rows = compare(root, "--stages", "eager", stage)
        assert status == 0, with_status(rows, "FAIL", "node", "backward")
    assert any("summed" in node for node in with_status(rows, "PASS", "node", "backward"))
