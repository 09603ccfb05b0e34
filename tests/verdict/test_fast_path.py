"""Generated programs pass what the stages would, and no more."""

from unittest import mock

import pytest
import torch

from acccheck.base.comparing import Band
from acccheck.trace.record import record
from acccheck.verdict import Judge, codegen, judge
from acccheck.verdict.fast_path import BandProgram


def layer_norm(x, w):
    variance, mean = torch.var_mean(x, [-1], correction=0, keepdim=True)
    return mean, (x - mean) * (variance + 1e-5).rsqrt() * w


def masked(x, w):
    rows = torch.arange(x.size(1))[:, None]
    return torch.where(rows % 3 == 0, x * 0.5, w + 2), (rows + 1).flatten()


def down_and_across(x, w):
    y = x.exp()
    return y.sum((0, 1)), y / y.sum(-1, keepdim=True) * w, y - y.mean(1, keepdim=True)


def repeats(x, w):
    first, second = x * 2, x * 2
    return first.abs() + second.view(x.shape).neg(), x * 2.0, second.clone().unsqueeze_(0)


def mutates(x, w):
    y = x + 1
    early = y * 3
    y.mul_(w)
    return early, y * 3, torch.ones(4).add_(1)


REFERENCES = [layer_norm, masked, down_and_across, repeats, mutates]


def inputs(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(size, generator=generator) for size in ((2, 11, 11), (11,))]


@pytest.fixture(params=[32, 1 << 16], ids=["tiled", "whole"])
def _tiles(request):
    with mock.patch("acccheck.verdict.codegen._TILE_ELEMENTS", request.param):
        yield


@pytest.mark.usefixtures("_tiles")
@pytest.mark.parametrize("reference", REFERENCES)
def test_a_program_passes_the_reference_and_no_wrong_element(reference):
    def bands(*given):
        return [Band(v, 1e-5 * v.is_floating_point()) for v in reference(*given)], ()

    program = BandProgram.generated(record(reference, inputs(0))[1], inputs(0), bands)
    given = inputs(1)
    right = reference(*given)
    assert program.fit(given, right)
    assert all(map(torch.equal, given, inputs(1)))
    for at, output in enumerate(right):
        for element in (0, output.numel() // 2, -1):
            wrong = output.clone()
            wrong.view(-1)[element] += 1
            assert not program.fit(given, [*right[:at], wrong, *right[at + 1 :]])
        assert not program.fit(given, [*right[:at], output[None], *right[at + 1 :]])


@pytest.mark.usefixtures("_tiles")
@pytest.mark.parametrize("exactly", [True, False])
def test_later_launches_pass_unrecorded_and_a_small_error_still_fails(exactly):
    def kernel(x, w):
        wide = (x, w) if exactly else (x.double(), w.double())
        return [output.float() for output in layer_norm(*wide)]

    site = Judge(layer_norm)
    for seed in range(12):
        assert site(inputs(seed), kernel(*inputs(seed))).passed
    given = inputs(11)
    with mock.patch.object(judge, "record", side_effect=AssertionError):
        assert site(given, kernel(*given)).passed
    mean, normalized = kernel(*given)
    normalized[1, 10, 10] *= 1.001
    assert site(given, [mean, normalized]).mismatches[0].output == 1


def test_a_site_in_a_job_is_prepared_at_its_first_launch_and_not_at_each_new_size():
    def launch(rows):
        x, w = inputs(0)
        return [x[:, :rows], w], [t.float() for t in layer_norm(x[:, :rows].double(), w.double())]

    site = Judge(layer_norm, will_repeat=True)
    assert site(*launch(11))
    with mock.patch.object(BandProgram, "generated", side_effect=AssertionError):
        assert site(*launch(7))
    with mock.patch.object(judge, "record", side_effect=AssertionError):
        assert site(*launch(11))


@pytest.mark.parametrize(("bytes_per_element", "is_prepared"), [(12, False), (256, True)])
def test_no_program_is_made_whose_bands_would_not_fit_the_cap(bytes_per_element, is_prepared):
    def uncuttable(x):
        return x.tanh().as_strided(x.shape, (1,))

    x = torch.linspace(-1, 1, 1000)
    site = Judge(uncuttable, max_bytes=bytes_per_element * 1000, of_graph=True, will_repeat=True)
    with mock.patch.object(BandProgram, "generated", wraps=BandProgram.generated) as generated:
        assert site([x], uncuttable(x))
        assert site([x], uncuttable(x))
    assert generated.called == is_prepared


def test_the_tiled_end_stops_at_a_reduction_across_rows():
    tape = record(lambda x, w: ((x.exp() / x.sum((0, 1), keepdim=True)).sin(),), inputs(0))[1]
    with mock.patch.object(codegen, "_TILE_ELEMENTS", 32):
        end = codegen.RowTiling.of(tape, [(2, 11, 11)]).end(tape)
    assert [step.name for step in end] == ["exp", "div", "sin"]


def test_what_float32_launches_were_allowed_is_not_allowed_in_float64():
    site, x = Judge(torch.exp), inputs(0)[0]
    assert site([x], x.exp())
    assert not site([x.double()], x.double().exp() * (1 + 2e-7))
    assert not site([x.double()], x.exp())
