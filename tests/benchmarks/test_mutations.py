import ast

import pytest

from benchmarks.faults.mutations import FACTORS, KINDS, edits

TRITON = """
@triton_heuristics.pointwise(triton_meta={'signature': {'out_ptr0': '*bf16', 'out_ptr1': '*i64'}})
@triton.jit
def kernel(in_ptr0, in_ptr1, out_ptr0, out_ptr1, xnumel, XBLOCK: tl.constexpr):
    xindex = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:]
    xmask = xindex < xnumel
    x0 = (xindex % 8)
    x1 = xindex // 8
    tmp0 = tl.load(in_ptr0 + (x1), xmask)
    tmp1 = tl.full([XBLOCK], 211, tl.int32)
    tmp2 = tmp0 + tmp1
    tmp3 = tmp0 < tmp1
    tmp4 = tl.load(in_ptr1 + (x0 + 8*tmp2), tmp3 & xmask, other=0.0)
    tmp5 = tl.full([1], 0.5, tl.float32)
    tmp6 = tmp4 * tmp5
    tl.store(out_ptr0 + (x0 + 8*x1), tmp6, xmask)
    tl.store(out_ptr1 + (x1), tmp2, xmask)
"""
CPP = """
extern "C" void kernel(const int64_t* in_ptr0, const float* in_ptr1, float* out_ptr0)
{
    for(int64_t x0=static_cast<int64_t>(0L); x0<static_cast<int64_t>(4L); x0+=static_cast<int64_t>(1L))
    {
        auto tmp0 = in_ptr0[static_cast<int64_t>(x0)];
        auto tmp1 = static_cast<int64_t>(211);
        auto tmp2 = tmp0 + tmp1;
        auto tmp3 = Vec::loadu(in_ptr1 + static_cast<int64_t>(8L*tmp2), static_cast<int64_t>(8L));
        tmp3.store(out_ptr0 + static_cast<int64_t>(8L*x0), static_cast<int64_t>(8L));
    }
    {
        auto tmp0 = in_ptr1[static_cast<int64_t>(0L)];
        auto tmp1 = static_cast<float>(0.5);
        auto tmp2 = tmp0 * tmp1;
        out_ptr0[static_cast<int64_t>(32L)] = tmp2;
    }
}
"""  # noqa: E501
SOURCES = {"triton": TRITON, "cpp": CPP}


def new_lines(backend, kind, old):
    found = edits(SOURCES[backend], backend)
    return [edit.new.strip() for edit in found if edit.kind == kind and old in edit.old]


@pytest.mark.parametrize("backend", SOURCES)
def test_every_kind_is_offered_and_changes_one_line(backend):
    source = SOURCES[backend]
    found = edits(source, backend)
    assert {edit.kind for edit in found} == set(KINDS)
    for edit in found:
        pairs = zip(source.split("\n"), edit.apply(source).split("\n"), strict=True)
        assert [pair for pair in pairs if pair[0] != pair[1]] == [(edit.old, edit.new)]
        assert edit.new.count("(") == edit.new.count(")")
        if backend == "triton":
            ast.parse(edit.apply(source))


@pytest.mark.parametrize("backend", SOURCES)
def test_what_decides_an_address_or_guards_a_load_is_left_alone(backend):
    edited = "\n".join(edit.old for edit in edits(SOURCES[backend], backend))
    for steering in ("211", "tmp0 + tmp1", "tmp0 < tmp1", "in_ptr0"):
        assert steering not in edited
    assert "0.5" in edited


def test_an_index_only_shrinks():
    assert new_lines("triton", "index", "out_ptr0") == [
        f"tl.store(out_ptr0 + ({address}), tmp6, xmask)"
        for address in ("tl.maximum(x0 + 8*x1 - 1, 0)", "x0 + 7*x1", "x0 + 0*x1")
    ]
    assert new_lines("triton", "index", "xindex") == ["x0 = (xindex % 7)", "x1 = xindex // 9"]


def test_a_negative_offset_keeps_its_coordinates():
    source = TRITON.replace("(x0 + 8*tmp2)", "((-4) + x0)")
    edited = [edit.old for edit in edits(source, "triton") if edit.kind == "index"]
    assert edited
    assert all("tl.store" in line for line in edited)


def test_only_floats_are_scaled():
    assert new_lines("triton", "scale", "") == [
        f"tl.store(out_ptr0 + (x0 + 8*x1), tmp6 * {factor}, xmask)" for factor in FACTORS
    ]
    assert new_lines("cpp", "scale", "32L") == [
        f"out_ptr0[static_cast<int64_t>(32L)] = tmp2 * {factor}f;" for factor in FACTORS
    ]


@pytest.mark.parametrize("backend", SOURCES)
def test_a_scale_knows_its_factor(backend):
    found = edits(SOURCES[backend], backend)
    assert {edit.factor for edit in found if edit.kind != "scale"} == {None}
    assert {edit.factor for edit in found if edit.kind == "scale"} == {*FACTORS, 0.999, 1.001}
