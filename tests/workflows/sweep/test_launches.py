from acccheck.workflows.sweep.contract import count_launches

WRAPPER = '''
"""
Compile-time auto-tuning block:
triton_poi_0.run(buf0, 8, stream=stream0)
"""
cpp_fused_0 = async_compile.cpp_pybinding(["float*"], "void kernel() { cpp_fused_0(x); }")
triton_poi_0 = async_compile.triton("triton_poi_0", "@triton_heuristics.pointwise(...)")
triton_red_1 = async_compile.triton("triton_red_1", "@triton_heuristics.reduction(...)")
multi_kernel_0 = async_compile.multi_kernel("multi_kernel_0", [triton_red_1])
mine_0 = async_compile.triton("mine", "@triton_heuristics.user_autotune(...)")

def partition_0(args):
    triton_poi_0.run(buf0, 8, stream=stream0)

class Runner:
    def call(self, args):
        # cpp_fused_0(buf0)
        buf0 = empty_strided_cpu((8,), (1,), torch.float32); cpp_fused_0(buf0)
        extern_kernels.mm(buf0, buf0, out=buf1)
        with torch.cuda._DeviceGuard(0):
            triton_poi_0.run(
                buf0, 8, stream=stream0)
            multi_kernel_0.run(buf0, 8, stream=stream0)
            mine_0.run(buf0, 8, stream=stream0)
        checker.before(triton_poi_0, "cpp_fused_0(buf0)")
'''


def test_only_statements_that_launch_a_generated_kernel_count():
    assert count_launches(WRAPPER) == {"cpp_fused_0": 1, "triton_poi_0": 2, "multi_kernel_0": 1}
