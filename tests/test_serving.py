"""A serving engine calls Inductor itself, and keeps its graphs in a cache of its own."""

from tests.harness import python

# As in vLLM, the cache's key is made of Inductor's global settings, before anything is compiled.
ENGINE = """
import hashlib, pathlib, sys, torch, torch._inductor
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.standalone_compile import AOTCompiledArtifact

class Wrong(CustomGraphPass):
    def uuid(self): return "wrong"
    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
            node.args = (node.args[0], 3.1)

key = hashlib.sha256(str(torch._inductor.config.save_config_portable()).encode()).hexdigest()
path, x = pathlib.Path(sys.argv[1] if sys.argv[1:] else key), torch.ones(4)
if path.exists():
    print("loaded")
    AOTCompiledArtifact.deserialize(path.read_bytes())(x)
else:
    def backend(graph, inputs):
        options = {"config_patches": {"post_grad_custom_post_pass": Wrong()}}
        compiled = torch._inductor.standalone_compile(graph, inputs, aot=True, options=options)
        with torch._functorch.config.patch(bundled_autograd_cache=True):
            path.write_bytes(compiled.serialize())
        return compiled

    torch.compile(lambda x: x.sin() * 3, backend=backend)(x)
"""


def test_a_warm_cache_does_not_turn_checking_off(tmp_path):
    checking = {"ACCCHECK": "1", "ACCCHECK_ON_FAIL": "exit"}
    assert python("-c", ENGINE, cwd=tmp_path).returncode == 0
    (unchecked,) = tmp_path.iterdir()
    for _ in range(2):
        run = python("-c", ENGINE, cwd=tmp_path, **checking)
        assert (run.returncode, run.stdout) == (1, ""), run.stderr
        assert "Culprit: post_grad_custom_post_pass (Wrong)" in run.stderr

    run = python("-c", ENGINE, unchecked, cwd=tmp_path, **checking)
    assert (run.returncode, run.stdout) == (2, "loaded\n"), run.stderr
    assert "compiled while checking was off" in run.stderr
