"""The judge's contract: what references and inputs it takes, and what it remembers."""

import gc
import subprocess
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F

from acccheck.base.dump_files import SUPPORT
from acccheck.dumps import copy_support
from acccheck.tolerance import Tolerances
from acccheck.verdict import Judge, draw
from tests.verdict import kernels as k
from tests.verdict.kernels import as_tuple, computed_in, randn, sequential_sum, verdict

BF16, F64 = torch.bfloat16, torch.float64


def counted(function):
    def reference(*inputs):
        reference.calls += 1
        return as_tuple(function)(*inputs)

    reference.calls = 0
    return reference


def passes_and_catches(function, *inputs):
    """The more exact answer passes and a scaled one fails, on a first launch and on later ones."""
    judge, right = Judge(as_tuple(function)), computed_in(F64, function, *inputs)
    assert all(judge(inputs, right).passed for _ in range(4))
    assert not judge(inputs, [t * 1.02 for t in right]).passed


class TestReferences:
    @pytest.mark.parametrize("dtype", [torch.float32, BF16])
    def test_writes_through_views(self, dtype):
        def reference(x, y):
            buffer = x.clone()
            row = buffer.t()[3]
            row.mul_(y).add_(1.5)
            buffer[:, :2] = buffer[:, 3:5].exp()
            buffer.t_()
            torch._foreach_add_([buffer], [x.t()], alpha=0.3)
            return buffer - buffer.mean(), row * 3

        passes_and_catches(reference, randn(40, 9, dtype=dtype), randn(40, seed=1, dtype=dtype))

    def test_reads_beyond_a_view(self):
        x = randn(3000)[5:9]

        def reference(x):
            return x.as_strided((10, 900), (7, 2)).sum(1)

        assert verdict(reference, [x], sequential_sum(x.as_strided((10, 900), (7, 2)), 1)).passed
        assert not verdict(reference, [x], reference(x) * 1.001).passed

    @pytest.mark.parametrize(
        "x",
        [
            randn(50, 1).expand(50, 60),
            randn(200).unfold(0, 60, 3),
            randn(60, 50).t(),
            torch.complex(randn(50, 60), randn(50, 60, seed=1)).conj().imag,
            randn(),
        ],
        ids=["expanded", "overlapping", "transposed", "negative bit", "0-d"],
    )
    def test_layouts(self, x):
        passes_and_catches(lambda x: (x.clone().sin() - 0.3).sum(-1), x)

    def test_empty_tensors_and_python_scalars(self):
        def reference(nothing, x, scale, size):
            return nothing.exp().sum(0), (x * scale).view(size, -1).sum(0), nothing * 2

        inputs = [torch.zeros(0, 3), randn(6000), 0.1, 3000]
        right = [torch.zeros(3), sequential_sum(inputs[1].view(3000, 2) * 0.1), inputs[0]]
        assert verdict(reference, inputs, *right).passed
        assert not verdict(reference, inputs, right[0] + 1, *right[1:]).passed

    def test_a_bare_tensor_is_one_output_and_only_a_pass_is_true(self):
        judge, x = Judge(torch.sin), randn(3, 4)
        assert judge([x], x.sin()) and judge([x], [x.sin()])
        assert not judge([x], x.cos())
        assert not Judge(lambda x: x.cumsum(0), max_bytes=1 << 20)([x := randn(100_000)], x)

    def test_inference_mode(self):
        with torch.inference_mode():
            passes_and_catches(
                lambda x: F.linear(x.t().reshape(30, 20), x.t()[:20, :20]).softmax(-1),
                randn(30, 20),
            )

    def test_undefined_elements_are_never_compared(self):
        def reference(x):
            padded = x.new_empty(12)
            padded[:8] = x
            return padded * 2, padded > 0

        x = randn(8)
        padded = F.pad(x, (0, 4), value=7.0)
        assert verdict(reference, [x], padded * 2, padded > 0).passed
        failure = verdict(reference, [x], padded * 3, padded > 0)
        assert [mismatch.mismatched for mismatch in failure.mismatches] == [8]

    @pytest.mark.parametrize(
        "reference",
        [
            lambda x, i: x[i],
            lambda x, i: x.gather(0, i[:, None]),
            lambda x, i: F.embedding(i, x),
            lambda x, i: x.index_add(0, i, x[:2]),
            lambda x, i: F.nll_loss(x.t()[:2], i),
        ],
    )
    def test_a_bad_index_raises_before_it_is_used(self, reference):
        judge = Judge(as_tuple(reference))
        with pytest.raises(IndexError, match="the reference uses an index that is out of range"):
            judge.expected([randn(4, 3), torch.tensor([0, 4])])
        inputs = [randn(4, 3), torch.tensor([0, 3])]
        assert torch.equal(judge.expected(inputs)[0], reference(*inputs))

    def test_a_sample_that_raises_is_only_discarded(self):
        def reference(table, x):
            return table[(x / 3).ceil().long()]

        inputs = [randn(4), torch.tensor([9.0, 4.0])]
        assert not verdict(reference, inputs, reference(*inputs) + 1).passed

    def test_with_no_sample_at_all_it_does_not_guess(self):
        def reference(x, known):
            return x[x.sin() == known].sum()

        x = randn(500)
        result = verdict(reference, [x, x.sin()], x.sum() + 1)
        assert not result.mismatches
        assert "every replay with rounding noise raised" in result.undecided

    def test_a_vmapped_function(self):
        def reference(x, positions):
            return torch.vmap(lambda row, at: (row + at / 64).sum())(x, positions)

        passes_and_catches(reference, randn(20, 300), torch.arange(20, dtype=torch.int32))

    def test_reproduced_random_numbers_are_exact_and_drawn_afresh(self):
        def uniform(seed):
            return torch.rand(4000, generator=torch.Generator().manual_seed(int(seed)))

        def reference(x, seed):
            return (draw(uniform, seed).to(BF16) > 0.1) * x * (1 / 0.9)

        judge, x = Judge(counted(reference)), randn(4000, dtype=BF16)
        for seed in torch.arange(6):
            kernel = ((uniform(seed) > 0.1) * x.float() * (1 / 0.9)).to(BF16)
            result = judge([x, seed], [kernel])
            assert (result.passed, result.ill_conditioned) == (True, None)
        assert judge.reference.calls == 2
        assert not judge([x, seed + 1], [kernel]).passed

    def test_an_error_of_the_plain_replay_propagates(self):
        with pytest.raises(ZeroDivisionError):
            verdict(lambda x: x * (1 / 0), [randn(2)], randn(2))

    @pytest.mark.parametrize("dtype", [torch.float32, BF16])
    def test_a_whole_model_with_its_gradients(self, dtype):
        def model(x, *weights):
            weights = [weight.detach().requires_grad_() for weight in weights]
            for weight in weights:
                h = F.linear(F.layer_norm(x, (32,)), weight)
                x = x + F.gelu(F.scaled_dot_product_attention(h, h, h, is_causal=True))
            loss = F.cross_entropy(x.flatten(0, 2), torch.arange(24))
            return x, loss, *torch.autograd.grad(loss, weights)

        inputs = [randn(2, 1, 12, 32), *(randn(32, 32, seed=seed) / 8 for seed in range(1, 5))]
        inputs = [t.to(dtype) for t in inputs]
        right = computed_in(F64, model, *inputs)
        assert verdict(model, inputs, *right).passed
        failure = verdict(model, inputs, *right[:-1], right[-1] * 1.3)
        assert [mismatch.output for mismatch in failure.mismatches] == [5]


def norm_inputs(seed):
    return [randn(16, 96, seed=seed), randn(96, seed=99), torch.zeros(96)]


def rms_inputs(seed):
    return [
        randn(*shape, seed=seed + at, dtype=BF16)
        for at, shape in enumerate([(32, 64)] * 2 + [(64,)])
    ]


SITES = {
    "layer norm": (k.layer_norm, k.welford_layer_norm, norm_inputs),
    "softmax": (k.softmax, k.gpu_softmax, lambda seed: [randn(32, 64, seed=seed) * 4]),
    "gelu": (k.gelu, lambda x: k.gelu(x.double()).float(), lambda s: [randn(4000, seed=s) * 2]),
    "sum": (lambda x: x.sum(0), sequential_sum, lambda seed: [randn(256, 64, seed=seed)]),
    "reloading": (k.rms_norm, k.reloading_rms_norm, rms_inputs),
}


def warmed(name):
    function, kernel, make_inputs = SITES[name]
    judge = Judge(counted(function))
    for seed in range(8):
        assert judge(make_inputs(seed), as_tuple(kernel)(*make_inputs(seed))).passed
    return judge, as_tuple(kernel), make_inputs


class TestLaterLaunches:
    @pytest.mark.parametrize("name", SITES)
    def test_rounding_noise_stays_on_the_short_way(self, name):
        judge, kernel, make_inputs = warmed(name)
        calls = judge.reference.calls
        for seed in range(8, 28):
            assert judge(make_inputs(seed), kernel(*make_inputs(seed))).passed
        assert judge.reference.calls <= calls + 1

    @pytest.mark.parametrize("name", ["layer norm", "gelu", "sum", "reloading"])
    def test_a_wrong_small_element_is_still_caught(self, name):
        judge, kernel, make_inputs = warmed(name)
        inputs = make_inputs(50)
        inputs[{"layer norm": 1, "reloading": 2}.get(name, 0)][..., 5] *= 1e-7
        *others, wrong = kernel(*inputs)
        wrong[..., 5] *= 1.001 if wrong.dtype == torch.float32 else 1.05
        assert not judge(inputs, [*others, wrong]).passed

    @pytest.mark.parametrize("name", SITES)
    def test_a_pass_tells_when_there_may_be_a_nan(self, name):
        judge, kernel, make_inputs = warmed(name)
        inputs = make_inputs(7)
        assert not judge(inputs, kernel(*inputs)).maybe_nan
        inputs[0][3] = torch.nan
        result = judge(inputs, kernel(*inputs))
        assert result.passed
        assert result.maybe_nan

    def test_new_sizes_and_scalars_are_not_taken_for_old_ones(self):
        judge, x = Judge(lambda x, scale: (x.sum(0) * scale,)), randn(500, 8)
        for _ in range(4):
            assert judge([x, 2.0], [sequential_sum(x) * 2]).passed
        assert not judge([x, 3.0], [sequential_sum(x) * 2]).passed
        assert judge([x[:400], 3.0], [sequential_sum(x[:400]) * 3]).passed

    def test_no_tensor_outlives_a_call(self):
        judge, kernel, make_inputs = warmed("layer norm")
        gc.collect()
        gc.disable()
        try:
            inputs = make_inputs(0)
            alive = [weakref.ref(tensor) for tensor in inputs]
            assert not judge(inputs, [inputs[0]]).passed
            assert judge(inputs, kernel(*inputs)).passed
            del inputs
            assert [ref() for ref in alive] == [None] * 3
        finally:
            gc.enable()

    def test_the_verdict_repeats_and_leaves_the_generator_alone(self):
        x, state = randn(500, 8), torch.get_rng_state()

        def reference(x):
            return x.sum(0) + torch.rand(8) + torch.empty(8).uniform_()

        assert verdict(reference, [x], x[0]) == verdict(reference, [x], x[0])
        assert torch.equal(state, torch.get_rng_state())


class TestOptions:
    def test_fixed_tolerances_replace_the_verdict(self):
        x, tolerances = randn(50), Tolerances.parse("rtol=1e-2,atol=0")
        judge = Judge(as_tuple(torch.sin), tolerances)
        assert all(judge([x], [x.sin() * 1.005]).passed for _ in range(2))
        (mismatch,) = judge([x], [x.sin() * 1.02]).mismatches
        assert (mismatch.rtol, mismatch.atol) == (1e-2, 0)

    def test_other_dtypes_keep_the_automatic_verdict(self):
        x, tolerances = randn(3000, 4), Tolerances.parse("bf16:rtol=1")
        for scale, right in ((1, True), (1.001, False)):
            actual = sequential_sum(x) * scale
            assert verdict(lambda x: x.sum(0), [x], actual, tolerances=tolerances).passed == right

    def test_a_comparator_replaces_the_verdict(self):
        x = randn(5)
        assert verdict(torch.sin, [x], x, comparator=lambda actual, _: actual is not None).passed
        failure = verdict(torch.sin, [x], x.sin(), comparator=lambda *_: False)
        assert "Mismatched: 0/5" in failure.mismatches[0].describe()

    def test_a_comparator_never_sees_an_output_of_the_wrong_form(self):
        x, seen = randn(5), []
        judge = Judge(lambda x: (x.sin(), x.cos(), -x), comparator=lambda a, _: not seen.append(a))
        failure = judge([x], [x[:2], x + 1, x.double()])
        assert [mismatch.output for mismatch in failure.mismatches] == [0, 2]
        assert [value.tolist() for value in seen] == [(x + 1).tolist()]

    def test_over_the_memory_bound_it_does_not_guess(self):
        x = randn(100_000)  # no part of a running sum can be replayed without all before it
        result = verdict(lambda x: x.cumsum(0), [x], x, max_bytes=1 << 20)
        assert not result.passed
        assert not result.mismatches
        assert "over the limit of 1 MiB" in result.undecided
        assert f"by up to {(x.cumsum(0) - x).abs().max():.3g} " in result.undecided
        assert verdict(lambda x: x.cumsum(0), [x], x, max_bytes=32 << 20).mismatches
        with pytest.raises(MemoryError, match="ACCCHECK_MAX_MEMORY"):
            verdict(lambda x: x.cumsum(0), [x], x, max_bytes=1 << 16)


def test_one_wrong_element_of_a_tensor_that_is_compared_in_chunks():
    x = randn(3, 400, 400).permute(2, 0, 1)
    actual = x.clone()
    actual[399, 2, 398] = 0
    (mismatch,) = verdict(torch.clone, [x], actual).mismatches
    assert [sample.position for sample in mismatch.samples] == [(399, 2, 398)]


def test_the_package_works_under_another_name(tmp_path):
    copy_support(tmp_path)
    script = (
        "import sys; sys.modules['acccheck'] = None\n"
        "import torch\n"
        f"from {SUPPORT}.verdict import Judge\n"
        "x = torch.ones(3)\n"
        "assert not Judge(lambda x: (x.exp(),))([x], [x]).passed\n"
    )
    environment = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


@pytest.mark.cuda
class TestOnAGpu:
    @pytest.mark.parametrize("name", SITES)
    def test_rounding_passes_and_a_scale_fails(self, name):
        function, kernel, make_inputs = SITES[name]
        judge = Judge(as_tuple(function))
        for seed in range(5):
            inputs = [t.cuda() for t in make_inputs(seed)]
            right = [t.cuda() for t in as_tuple(kernel)(*make_inputs(seed))]
            assert judge(inputs, right).passed
        assert not judge(inputs, [t * 1.02 for t in right]).passed

    def test_a_bad_index_on_a_later_launch_leaves_the_device_usable(self):
        judge = Judge(lambda table, index: (table[index] * 2,))
        table, index = randn(4, 3).cuda(), torch.tensor([0, 3]).cuda()
        for _ in range(4):
            assert judge([table, index], [table[index] * 2]).passed
        with pytest.raises(IndexError):
            judge([table, index + torch.tensor([0, 1]).cuda()], [table[index] * 2])
        assert table.sum().isfinite()


def test_a_thread_neither_waits_for_the_verdict_of_another_nor_shares_its_caches():
    entered, resume, verdicts = threading.Event(), threading.Event(), []

    def reference(x):
        if threading.current_thread() is slow:
            entered.set()
            assert resume.wait(30)
        return (x + 1,)

    judge, x = Judge(reference), torch.arange(4.0)
    slow = threading.Thread(target=lambda: verdicts.append(judge([x], [x + 1])))
    slow.start()
    try:
        assert entered.wait(30)
        assert judge([x], [x + 1]).passed
        assert not judge([x], [x + 2]).passed
        assert torch.equal(judge.expected([x])[0], x + 1)
        assert not judge._fast._sightings
    finally:
        resume.set()
        slow.join()
    assert verdicts[0].passed
