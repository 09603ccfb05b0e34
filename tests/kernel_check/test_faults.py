"""Faults planted in a kernel's text are caught, and blamed on that launch alone."""

import re
from unittest import mock

import pytest
import torch
from torch._inductor.lowering import fallback_handler, lowerings

from acccheck.plan.definitions import definitions
from tests.backends import CUDA, INTERPRETER, everywhere, on, on_triton
from tests.harness import checked, edited_wrappers, generated, python

AS_LIBRARY_CALL = {torch.ops.aten.cummax.default: fallback_handler(torch.ops.aten.cummax.default)}


def in_kernel(glob, pattern, replacement):
    """An edit of the first match in the kernel whose name contains `glob`."""

    def edit(source):
        for name, definition in definitions(source).items():
            if re.search(glob, name):
                edited = re.sub(pattern, replacement, definition.body, count=1)
                return source.replace(definition.body, edited)
        return source

    return edit


def blamed_site(report):
    names = {failure.name for failure in report.failures}
    assert names == {kernel.name for kernel in report.kernels if kernel.failed}
    (name,) = names
    return name


@everywhere
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_missing_store_is_caught_though_memory_holds_the_answer(backend, dtype):
    def fn(x, y):
        # The second negation lands in the buffer of the first, which holds the same values.
        first = torch.cummax(x.neg(), 0).values
        return first, torch.cummax(torch.where(first < 0, y.neg(), first), 1).values

    def drop_last_launch(source):
        *_, last = re.finditer(r"(?m)^ +(?=\w+_fused\w*neg\w*(\.run)?\()", source)
        return f"{source[: last.end()]}False and {source[last.end() :]}"

    x = torch.arange(2, 18, device=backend.device).view(4, 4).to(dtype)
    with edited_wrappers(drop_last_launch), mock.patch.dict(lowerings, AS_LIBRARY_CALL):
        report, _ = checked(fn, x, x.clone())
    assert "neg" in blamed_site(report)
    sample = report.failures[0].mismatches[0]["samples"][0]
    assert str(sample[1]) in (["nan"] if dtype.is_floating_point else ["0", "1"])


@on_triton
@pytest.mark.parametrize("value", [0, 1])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_one_missing_element_is_caught_at_once_whatever_it_should_be(backend, dtype, value):
    x = torch.full((12,), float(value), device=backend.device)
    with edited_wrappers(in_kernel("fused", "xindex < xnumel", "xindex < xnumel - 1")):
        report, _ = checked(lambda x: (x > 0).to(dtype), x)
    (failure,) = [failure for failure in report.failures if failure.level == "kernel"]
    assert failure.mismatches[0]["mismatched"] == 1
    assert "gave the same bits" in failure.message
    if dtype is torch.bool and value == 0:
        assert python(report.folder / failure.script).returncode == 1


@on_triton
def test_a_store_into_an_input_names_the_launch_that_made_it(backend):
    def fn(x, w):
        waiting = x.cumsum(1)
        return (waiting.sin() @ w) + waiting

    def scribble(match):
        return f"{match[0]}\n    tl.store(in_ptr0 + (x0), tmp0 * 2, xmask)"

    x = torch.randn(5, 6, device=backend.device)
    with (
        edited_wrappers(in_kernel("sin", r"tl\.store\(out_ptr\d.*", scribble)),
        torch._inductor.config.patch(max_fusion_size=1),
    ):
        report, _ = checked(fn, x, torch.randn(6, 6, device=backend.device))
    assert "sin" in blamed_site(report)
    assert "overwrote buf0, made by" in "".join(failure.message for failure in report.failures)


@everywhere
def test_a_reused_buffer_that_was_still_needed_names_the_launch_that_overwrote_it(backend):
    def fn(x, w):
        waiting = x.sin()
        other = ((waiting @ w).cos() * 2) @ w
        return waiting, other.t() @ waiting

    def reuse_too_early(source):
        return re.sub(r"(?m)^( +buf2) = buf1; del buf1  # reuse", r"\1 = buf0.view(6, 6)", source)

    x = torch.randn(6, 6, device=backend.device)
    with edited_wrappers(reuse_too_early):
        report, _ = checked(fn, x, x.t().contiguous())
    assert "cos" in blamed_site(report)


@on_triton
@pytest.mark.parametrize("stage", ["triton_red", "triton_per"])
def test_each_launch_of_a_split_reduction_answers_for_itself(backend, stage):
    scale = in_kernel(stage, r"(tl\.store\(out_ptr0 \+ .*), (tmp\d+),", r"\1, \2 * 1.001,")
    with edited_wrappers(scale):
        report, _ = checked(lambda x: x.sum(), torch.rand(20000, device=backend.device))
    assert len(generated(report)) == 2
    assert blamed_site(report).startswith(stage)
    assert report.failures[0].details["checked_with"] == []


@on(INTERPRETER)
@pytest.mark.parametrize("launch", range(4))
def test_each_launch_of_a_split_two_pass_variance_answers_for_itself(backend, launch):
    scale = in_kernel(f"_{launch}$", r"(tl\.store\(\w+ \+ .*), (tmp\d+),", r"\1, \2 * 1.01,")
    two_passes = mock.patch("torch._inductor.lowering.use_two_step_variance", return_value=True)
    with edited_wrappers(scale), two_passes:
        report, _ = checked(lambda x: torch.var_mean(x, 1), torch.rand(2, 20000) + 3)
    assert len(generated(report)) == 4
    assert blamed_site(report).endswith(f"_{launch}")


@on(INTERPRETER)  # On CUDA the exp gets no kernel of its own.
def test_a_promoted_argument_with_a_buffer_of_its_own_answers_for_itself(backend):
    def fn(scores, a, b):
        return (scores + (a * b).exp()).softmax(-1)

    scale = in_kernel("poi.*exp", r"(tl\.store\(\w+ \+ .*), (tmp\d+),", r"\1, \2 * 1.1,")
    halves = torch.randn(2, 12, 12, device=backend.device).bfloat16()
    with edited_wrappers(scale), torch._inductor.config.patch(realize_reads_threshold=1):
        report, _ = checked(fn, torch.randn(8, 12, 12, device=backend.device), *halves)
    assert "exp" in blamed_site(report)
    assert report.failures[0].details["checked_with"] == []


@on_triton
def test_a_wrong_random_seed_is_caught(backend):
    shift = in_kernel("rand", r"(tl\.load\(\w+ \+ load_seed_offset\))", r"\1 + 1")
    with edited_wrappers(shift):
        report, _ = checked(
            lambda x: x + torch.rand_like(x), torch.zeros(50, device=backend.device)
        )
    assert "rand" in blamed_site(report)


@on(INTERPRETER, CUDA)
def test_a_kernel_that_differs_from_launch_to_launch_is_called_a_race(backend):
    def drift(match):
        address = "in_ptr0.to(tl.int64)" if backend == CUDA else "_next()"
        return f"tl.store(out_ptr0 + (x0), tmp1 + ({address} // 64 % 100003 + 1), xmask)"

    def edit(source):
        source = in_kernel("sin", r"tl\.store.*", drift)(source)
        counter = "import itertools\n_next = itertools.count(64, 64).__next__\nimport triton\n"
        return source.replace("'''\nimport triton\n", f"'''\n{counter}")

    with edited_wrappers(edit):
        report, _ = checked(torch.sin, torch.randn(50, device=backend.device))
    assert report.failures[0].details["repeatable"] is False
    assert "a race, or faulty hardware" in report.failures[0].message
