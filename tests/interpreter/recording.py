"""Records the Triton launches of compiled programs, as a dump would.

`python -m tests.interpreter.recording FILE` does so in the interpreter, for the launcher's tests.
"""

import copy
import json
import sys

import torch
import torch._inductor.compile_fx
from torch._inductor.utils import fresh_cache

from acccheck.base.patching import Patch, PatchSet
from acccheck.replay import launcher
from tests.gpu_features import FEATURES

# One for each way in which a launcher takes its grid and its constants.
RECORDED_FEATURES = ["welford", "combo_kernel", "matmul_template", "user_kernel", "foreach"]


def record(program):
    sources, launches = {}, []

    def keeping_source(define):
        def call(compiler, name, source, *args, **kwargs):
            sources[name] = source
            return define(compiler, name, source, *args, **kwargs)

        return call

    def recording(run):
        def call(kernel, *args, **kwargs):
            before = copy.deepcopy([x.detach() if torch.is_tensor(x) else x for x in args])
            run(kernel, *args, **kwargs)
            after = [x.detach().clone() if torch.is_tensor(x) else x for x in args]
            name = kernel.fn.__name__
            config = json.loads(json.dumps(launcher.launch_config(kernel)))
            launches.append(((name, sources[name], config), before, after))

        return call

    patches = [
        Patch("torch._inductor.async_compile:AsyncCompile.triton", keeping_source),
        Patch("torch._inductor.runtime.triton_heuristics:CachingAutotuner.run", recording),
    ]
    torch.compiler.reset()
    with PatchSet(patches), fresh_cache(), torch._inductor.config.patch(compile_threads=1):
        program()
    return launches


def scaled_row_sums(x):
    return (x * x.size(0)).sum(1)


def record_all(device):
    recorded = {name: record(lambda f=FEATURES[name]: f.run(device)) for name in RECORDED_FEATURES}
    x = torch.randn(6, 50, device=device)
    recorded["dynamic"] = record(lambda: torch.compile(scaled_row_sums, dynamic=True)(x))
    return recorded


if __name__ == "__main__":
    torch.save(record_all("cpu"), sys.argv[1])
