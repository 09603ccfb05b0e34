"""The C++ reader, on statements as Inductor writes them."""

import pytest

from acccheck.inductor.planner.widths import read_widths
from acccheck.plan.definitions import Definition

VECTOR = "at::vec::Vectorized<at::BFloat16>"
LOAD = f"auto tmp0 = {VECTOR}::loadu(in_ptr0 + static_cast<int64_t>(x0 + (2L*x1)), 16);"
WIDEN = "auto tmp1 = at::vec::convert<float,2,at::BFloat16,1>(tmp0);"
NARROW = "auto tmp2 = at::vec::convert<at::BFloat16,1,float,2>(tmp1 * tmp1);"
STORE = "tmp2.store(out_ptr0 + static_cast<int64_t>(x0), static_cast<int64_t>(16));"
PLAIN = LOAD + WIDEN + NARROW + STORE
SCALAR = "auto tmp0 = in_ptr0[static_cast<int64_t>(x0)]; auto tmp1 = c10::convert<float>(tmp0);"
SCALAR_NARROW = "auto tmp2 = c10::convert<at::BFloat16>(tmp1);"
GATHER = f"""
auto tmp0 =
[&]
{{
    __at_align__ std::array<at::BFloat16, 32> tmpbuf;
    #pragma GCC unroll 16
    for (long x0_inner = 0; x0_inner < static_cast<int64_t>(16); x0_inner++)
    {{
        tmpbuf[x0_inner] = in_ptr0[static_cast<int64_t>(indices[x0_inner])];
    }}
    return {VECTOR}::loadu(tmpbuf.data(), static_cast<int64_t>(16));
}}
()
;
"""
TILE = "alignas(std::max(std::size_t(8), alignof(at::BFloat16))) at::BFloat16 tmp9[8*8];"
LOCAL = """
std::unique_ptr<at::BFloat16 []> buf_local_buffer_data_0 = std::make_unique<at::BFloat16 []>(64L);
at::BFloat16* local_buffer_data_0 = buf_local_buffer_data_0.get();
"""


def widths_of(*loops, dtype="BFloat16"):
    body = "".join(f"for(int64_t x0=0; x0<64; x0+=16) {{ {loop} }}" for loop in loops)
    source = f"""
#include <torch/csrc/inductor/cpp_prefix.h>
extern "C"  void  kernel(at::BFloat16* in_out_ptr0,
                       const at::BFloat16* in_ptr0,
                       float* out_ptr1,
                       const int64_t ks0)
{{
    auto out_ptr0 = in_out_ptr0;
    {body}
}}"""
    return read_widths(Definition("cpp", source.replace("BFloat16", dtype)))


@pytest.mark.parametrize("dtype", ["BFloat16", "Half"])
@pytest.mark.parametrize(
    "loop",
    [
        PLAIN,
        PLAIN.replace("in_ptr0", "in_out_ptr0"),
        GATHER + WIDEN + NARROW + STORE,
        LOAD + "auto tmp2 = tmp0.neg();" + STORE,
        SCALAR + SCALAR_NARROW + "out_ptr0[static_cast<int64_t>(x0)] = tmp2;",
        "out_ptr0[static_cast<int64_t>(0L)] = static_cast<at::BFloat16>(tmp_acc0);",
        TILE + "transpose_mxn<at::BFloat16,8,8,false>(in_ptr0 + x0, 64L, tmp9, 8);",
    ],
)
def test_a_kernel_that_rounds_only_as_it_stores(loop, dtype):
    widths = widths_of(loop, dtype=dtype)
    assert widths.parameters == ("in_out_ptr0", "in_ptr0", "out_ptr1", "ks0")
    assert not widths.reloads({"in_out_ptr0"})
    assert not widths.has_local_buffer


@pytest.mark.parametrize(
    "loops",
    [
        (PLAIN, PLAIN.replace("in_ptr0", "in_out_ptr0")),
        (PLAIN, SCALAR.replace("in_ptr0", "out_ptr0")),
        (PLAIN, GATHER.replace("in_ptr0", "out_ptr0")),
        (PLAIN, TILE + "transpose_mxn<at::BFloat16,8,8,false>(out_ptr0 + x0, 64L, tmp9, 8);"),
        (SCALAR + SCALAR_NARROW + "auto tmp3 = c10::convert<float>(tmp2); out_ptr0[x0] = tmp2;",),
    ],
)
def test_a_stored_value_that_is_read_again(loops):
    widths = widths_of(*loops)
    assert widths.reloads({"in_out_ptr0"})
    assert not widths.reloads({"in_ptr0"})


def test_a_local_buffer_is_seen():
    assert widths_of(LOCAL + PLAIN.replace("out_ptr0", "local_buffer_data_0")).has_local_buffer


def test_constants_are_read():
    loop = "auto tmp7 = static_cast<float>(-0.3); auto tmp8 = static_cast<float>(1e-05);"
    assert widths_of(loop + PLAIN).literals == (1e-05, 0.3)


@pytest.mark.parametrize(
    "loop",
    [
        # Round trips that are not stored, as emulate_precision_casts makes.
        LOAD + WIDEN + NARROW + "auto tmp3 = at::vec::convert<float,2,at::BFloat16,1>(tmp2);",
        SCALAR + SCALAR_NARROW + "auto tmp3 = (tmp2); auto tmp4 = static_cast<float>(tmp3);",
        SCALAR + "auto tmp2 = c10::convert<float>(c10::convert<at::BFloat16>(tmp1));",
        SCALAR + SCALAR_NARROW + "out_ptr1[x0] = tmp2;",
        GATHER.replace("in_ptr0[", "floats[") + WIDEN,
        "auto tmp0 = static_cast<at::BFloat16>(0.3); auto tmp1 = c10::convert<float>(tmp0);",
        # Arithmetic in 16 bits.
        LOAD + "auto tmp2 = tmp0 * tmp0;" + STORE,
        GATHER + "auto tmp2 = tmp0.exp();" + STORE,
        "auto tmp2 = in_ptr0[x0] + in_ptr0[x1];",
        "at::BFloat16 tmp_acc0 = 0;",
        # Atomics, and their forms for one thread.
        LOAD + "atomic_add(&out_ptr0[x0], tmp0);",
        SCALAR + "out_ptr0[x0] += tmp0;",
        LOAD + f"(tmp0 + {VECTOR}::loadu(out_ptr0 + x0, 16)).store(out_ptr0 + x0, 16);",
        TILE + "transpose_mxn<at::BFloat16,8,8,true>(tmp9, 8, out_ptr0 + x0, 64L);",
        # What is not known.
        "kernel_micro_gemm<false>(in_ptr0, out_ptr1);",
        "auto tmp5 = in_ptr0 + 8;",
        LOAD + "apply([&] { return tmp0; });",
    ],
)
def test_any_doubt_gives_none(loop):
    assert widths_of(loop) is None
    assert widths_of(PLAIN, loop, PLAIN) is None
