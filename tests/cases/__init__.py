"""Small programs on which torch.compile differs from eager; SOURCE says where each is from.

KIND is model-labelled, by replaying the post-grad graph eagerly:

- kernel: a launch disagrees with its slice of the graph;
- graph: no single kernel is wrong, yet the result is;
- cache: a cached graph is stale;
- trace: Dynamo's graph is already wrong;
- benign: assert_close against eager fails, and nothing is wrong;
- borderline: either verdict can be defended.

Those in `scripts/` run by themselves, and print `differs` or `same`.

They were made on torch 2.13 with AVX2. Other versions and vector widths fix or hide some.
"""

import importlib
import re
from pathlib import Path


def names(kind=None):
    """Without importing: some cases set Inductor's options as they are imported."""
    files = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    kinds = {file.stem: re.search(r'KIND = "(\w+)"', file.read_text())[1] for file in files}
    return [name for name, found in kinds.items() if kind in (None, found)]


def load(name):
    return importlib.import_module(f"{__name__}.{name}")
