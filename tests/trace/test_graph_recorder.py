import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

from acccheck.base.skips import Skip
from acccheck.dumps.graph_dump import trace_source
from acccheck.graphs.call import GraphCall, autocast
from acccheck.trace.graph_recorder import record
from tests.graph_check.programs import call_of


def in_place_views(x):
    y = x + 1
    z = y.detach()
    y.t_().unsqueeze_(0).transpose_(0, 1)
    z[0] = 5
    return y, z


def reseated(x):
    y = x * 2
    return torch.empty(0).set_(y.untyped_storage(), 2, (3,), (2,)) + 1


def statistics(x):
    mean, variance = x[0].clone(), x[1].abs()
    return F.batch_norm(x, mean, variance, training=True), mean, variance


def inferring(x):
    with torch.inference_mode():
        return F.linear(x, x).reshape(-1)


PROGRAMS = [
    lambda x: x.mul_(2).sum(0),
    lambda x: (x[1:].add_(x[:-1].clone()), x.view(torch.int32) + 1),
    lambda x: x * torch.tensor([1.0, float("inf"), -0.0, 2.0]),
    lambda x: (*x.split(2), *x.max(0), x.shape[0]),
    lambda x: x * x.sum().item(),
    lambda x: torch.complex(x, x).conj() * 2j,
    lambda x: torch._foreach_mul([x, x + 1], 3.0),
    lambda x: torch.add(x, 1, out=torch.empty(4, 4)),
    lambda x: x.to_sparse().to_dense(),
    in_place_views,
    reseated,
    statistics,
    inferring,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_trace_and_its_source_give_what_the_run_gave(program):
    x = torch.randn(4, 4)
    original = x.clone()
    call = call_of(x)
    run = call.run(program)
    assert run.error is None
    for label, value in run.outcome.values.items():
        assert torch.equal(run.trace.only([label]).run(call.values)[label], value), label
    scope = {}
    exec(trace_source(run.trace, "A test"), scope)
    values = scope["graph"](x0=x.clone(), **run.trace.constants, device="cpu")
    torch.testing.assert_close(values, run.outcome.values, rtol=0, atol=0)
    assert torch.equal(x, original) and torch.equal(call.values["x0"], original)


def test_what_depends_on_random_numbers_is_known_and_none_is_drawn():
    def program(x, cache):
        noisy = F.dropout(x, 0.5)
        clean = cache + 1
        cache[0] = noisy[0]
        quiet = F.scaled_dot_product_attention(*[x[None, None]] * 3)
        return noisy * 2, clean, quiet

    call = call_of(torch.randn(4, 4), torch.zeros(4, 4))
    state = torch.get_rng_state()
    assert call.run(program).random == {"output 0", "input x1"}
    assert torch.equal(torch.get_rng_state(), state)


def test_a_branch_on_a_random_number_makes_all_after_it_random():
    run = call_of(torch.ones(2)).run(lambda x: x + 1 if torch.rand(()) > 0.5 else x - 1)
    assert run.random == {"output 0"}


def test_a_custom_op_is_never_run():
    calls = []

    @torch.library.custom_op("acccheck_test::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x + 1

    with pytest.raises(Skip, match=r"acccheck_test\.counted"):
        call_of(torch.ones(2)).run(counted)
    assert not calls


def test_memory_that_is_alive_counts_against_the_cap():
    def chain(x):
        for _ in range(20):
            x = x + 1
        return x

    call = GraphCall.capture({"x": torch.ones(1000)}, max_bytes=8 * 4000)
    assert call.run(chain).error is None
    with pytest.raises(Skip, match="ACCCHECK_MAX_MEMORY"):
        call.run(lambda x: [x + step for step in range(20)])


def test_borrowed_memory_is_copied_before_it_is_written():
    weight = torch.ones(3)
    run = record(lambda v: {"output 0": v["w"].add_(1)}, {"w": weight}, borrowed={"w"})
    assert weight.tolist() == [1, 1, 1]
    assert run.outcome.values["output 0"].tolist() == [2, 2, 2]
    assert run.trace.written == {"w"}


def test_an_error_ends_the_trace_with_its_op():
    run = call_of(torch.ones(3)).run(lambda x: (x + 1).view(2))
    assert run.error.startswith("RuntimeError: shape")
    assert run.trace.steps[-1].op is torch.ops.aten.view.default


def test_a_foreach_write_to_a_view_has_eagers_gradient():
    def fn(values):
        added = values["y"].requires_grad_()
        view = (values["x"].requires_grad_() * 1).t()
        torch._foreach_add_([view], [added * 3])
        return {"output 0": torch.autograd.grad((view + 1).sum(), added)[0]}

    run = record(fn, {"x": torch.ones(2, 2), "y": torch.ones(2, 2)})
    assert run.error is None
    assert run.outcome.values["output 0"].tolist() == [[3, 3], [3, 3]]


def test_a_run_keeps_its_own_copy_only_of_an_input_that_it_changed():
    call = call_of(torch.ones(4), torch.ones(4), torch.ones(2, 3))
    values = call.run(lambda a, b, c: a + b.add_(1) + c.t_().sum()).outcome.values
    assert values["input x0"] is call.arguments["x0"]
    assert values["input x1"].tolist() == [2] * 4
    assert values["input x2"].shape == (3, 2)
    assert call.arguments["x1"].tolist() == [1] * 4


def test_a_subclass_is_recorded_as_its_plain_tensors():
    a, b, c, d = (torch.randn(3) for _ in range(4))
    call = call_of(TwoTensor(TwoTensor(a, b), TwoTensor(c, d)))
    run = call.run(lambda x: x * 2)
    assert run.trace.inputs == ("x0__a__a", "x0__a__b", "x0__b__a", "x0__b__b")
    assert torch.equal(run.trace.run(call.values)["output 0__b__a"], c * 2)


def test_a_bad_index_ends_the_trace_before_its_op_writes():
    seen = []

    def program(x):
        seen.append(x)
        return x.index_put_((torch.tensor([7]),), torch.tensor(5.0))

    run = call_of(torch.zeros(3)).run(program)
    assert run.is_rejected and run.trace.steps[-1].op is torch.ops.aten.index_put_.default
    assert not seen[0].any()


def test_a_run_keeps_no_sparse_intermediate():
    def program(values):
        sparse = weakref.ref(values["x"].to_sparse())
        return {"output 0": int(sparse() is None)}

    assert record(program, {"x": torch.ones(4)}).outcome.values["output 0"] == 1


def test_the_first_attempt_is_freed_before_borrowed_memory_is_copied():
    attempts = []

    def program(values):
        attempts.append(weakref.ref(values["own"].untyped_storage()))
        values["borrowed"].add_(1)
        return {"output 0": int(attempts[0]() is None)}

    run = record(program, {"own": torch.ones(4), "borrowed": torch.ones(4)}, borrowed={"borrowed"})
    assert len(attempts) == 2 and run.outcome.values["output 0"] == 1


def test_autocast_is_put_back_if_turning_it_on_fails():
    with pytest.raises(RuntimeError), autocast({"cpu": torch.bfloat16, "none": torch.float16}):
        pass
    assert not torch.is_autocast_enabled("cpu")
