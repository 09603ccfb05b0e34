from types import SimpleNamespace

import pytest
import torch

from acccheck.workflows.minimize import issue
from acccheck.workflows.minimize import script as values
from acccheck.workflows.minimize.evaluation import blocks_of, defined, evaluate
from acccheck.workflows.minimize.script import Aspect, Candidate, Observation, WrongOutput
from acccheck.workflows.minimize.search import only
from tests.workflows.minimize.subjects import subject

POOL = torch.arange(48.0)


@pytest.mark.parametrize(
    "tensors",
    [
        [POOL.view(2, 4, 6).permute(2, 0, 1)],
        [POOL.view(6, 8)[1:, ::3]],
        [POOL[:4].expand(3, 4)],
        [POOL[:40], POOL[8:]],
        [POOL[2:], POOL.view(torch.int16)[1:9]],
        [torch.complex(POOL, POOL).conj().imag],
        [POOL[3], POOL[:0], POOL > 3],
    ],
)
def test_blocks_give_the_inputs_back(tensors):
    named = {f"t{index}": tensor for index, tensor in enumerate(tensors)}
    for block in blocks_of(named, whole=False):
        for name, view in block.views.items():
            made = eval(view.format("data"), {"torch": torch, "data": block.data})
            assert torch.equal(made, named[name]) and made.is_neg() == named[name].is_neg()
            assert made.stride() == named[name].stride()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_full_literals_are_exact(dtype):
    data = torch.cat([torch.randn(40, dtype=torch.float64), torch.tensor([-0.0, -torch.inf])]).to(
        dtype
    )
    *_, text = values.literal_texts(data)
    assert torch.equal(eval(text, defined("", "cpu")).view(torch.uint8), data.view(torch.uint8))


def test_no_read_moves_past_a_write():
    def fn(x):
        doubled = x[1:, ::2] * -2
        x.add_(1)
        return doubled.sin() + x.sum()

    x, scope = torch.randn(3, 4), defined("", "cpu")
    script = Candidate.of(subject(fn, x)).for_trial()
    exec(script.rpartition("\n")[0], scope)
    assert torch.equal(scope["fn"](x.clone()), fn(x.clone()))
    assert "a[1:, ::2] * -2" in script


def test_a_cut_takes_values_as_they_are_when_read_and_drops_random_ops():
    def fn(x):
        x.add_(1)
        return x * torch.rand_like(x)

    whole = subject(fn, torch.zeros(3))
    part = only(whole, evaluate(whole), ["rand_like", "mul"])
    assert [op.name for op in part.spec.ops] == ["mul"]
    assert torch.equal(part.values["x"], torch.ones(3)) and not whole.values["x"].any()


def test_the_issue_has_versions_and_settings_and_keeps_text_inside_its_fence():
    case = SimpleNamespace(place="op\n# forged", options={"a.b": 2}, setting="c = 1")
    candidate = Candidate.of(subject(lambda x: torch.amax(x), torch.ones(3), options={"x": "```"}))
    seen = Observation(Aspect.VALUES, "a.grad", is_gradient=True)
    failing = candidate.failing(seen, WrongOutput("one row", message="not close"))
    page = issue.draft(case, failing, (), "", is_minimized=False)
    assert page.startswith("# [inductor] torch.compile gives a wrong gradient for `amax` on cpu")
    assert f"PyTorch version: {torch.__version__}" in page and "a.b = 2" in page
    assert "minimized" not in page and "c = 1" not in page and "a person" in page
    assert (
        "'```'" in page
        and f"````python\n{failing.repro()}````" in page
        and "\n# forged" not in page
    )
