"""Small programs on which torch.compile differs from eager; SOURCE says where each is from.

KIND is model-labelled, by replaying the post-grad graph eagerly:

- kernel: a launch disagrees with its slice of the graph;
- overrun: a kernel loads or stores past its buffer;
- graph: no single kernel is wrong, yet the result is;
- cache: a cached graph is stale;
- strides: a result has other strides than in eager;
- raises: eager rejects the call, and the compiled code returns numbers;
- random: the backward draws other numbers than the forward did;
- aoti: an AOTInductor package is wrong;
- trace, autograd: Dynamo's graph, or its link to autograd, is already wrong;
- program: only the whole program shows it;
- benign: assert_close against eager fails, and nothing is wrong;
- borderline: either verdict can be defended.

Those in `scripts/` run by themselves, and print `differs` or `same`.

They were made on torch 2.13 with AVX2. Other versions and vector widths fix or hide some.
"""

import importlib
import re
from pathlib import Path


def names(kind, backend=""):
    """Without importing: some cases set Inductor's options as they are imported."""
    files = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    wanted = rf'KIND = "{kind}"\nBACKENDS = .*{backend}'
    return [file.stem for file in files if re.search(wanted, file.read_text())]


def load(name):
    return importlib.import_module(f"{__name__}.{name}")
