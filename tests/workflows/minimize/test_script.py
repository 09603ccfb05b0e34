import pytest
import torch

from acccheck.trace.printer import Unprintable
from acccheck.workflows.minimize import issue
from acccheck.workflows.minimize import script as values
from acccheck.workflows.minimize.evaluation import blocks_of, evaluate, namespace
from acccheck.workflows.minimize.script import Aspect
from acccheck.workflows.minimize.search import only
from acccheck.workflows.minimize.starts import FailureCase
from acccheck.workflows.minimize.trials import Candidate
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
    assert torch.equal(eval(text, namespace("cpu")).view(torch.uint8), data.view(torch.uint8))


def test_no_read_moves_past_a_write():
    def fn(x):
        doubled = x[1:, ::2] * -2
        x.add_(1)
        return doubled.sin() + x.sum()

    x, scope = torch.randn(3, 4), namespace("cpu")
    script = Candidate.of(subject(fn, x)).script.for_trial()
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


@torch.fx.wrap
def users_own(x):
    return x


def test_a_function_that_is_not_torchs_is_refused():
    with pytest.raises(Unprintable, match="users_own"):
        subject(lambda x: users_own(x), torch.ones(1))


def test_the_issue_has_versions_and_settings_and_keeps_text_inside_its_fence(tmp_path):
    case = FailureCase("op\n# forged", tmp_path / "data_fail_1.pth", [], "cpu", options={"a.b": 2})
    evidence = issue.Evidence(Aspect.VALUES, "one row", ["aten.amax.default"], is_gradient=True)
    page = issue.with_repro(case, evidence, "x = '```'\n", "not close", [])
    assert page.startswith("# [inductor] torch.compile gives a wrong gradient for `amax` on cpu")
    assert f"PyTorch version: {torch.__version__}" in page and "a.b = 2" in page
    assert "minimized" not in page + issue.with_replay(case) and "a person" in page
    assert "````python\nx = '```'\n````" in page and "\n# forged" not in page
