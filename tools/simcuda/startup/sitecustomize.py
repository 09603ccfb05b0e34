"""Python imports this as it starts, if `simcuda.environment()` has put this folder on its path."""

import importlib.util
import os
import sys
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent

# An empty list of devices hides the simulated one, as it hides a GPU.
if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
    # It is loaded by its path and under a name of its own: the checkout may not be on the path,
    # and the program may have another package named `tools`.
    _spec = importlib.util.spec_from_file_location("_simcuda", _PACKAGE / "__init__.py")
    _module = importlib.util.module_from_spec(_spec)
    sys.modules[_spec.name] = sys.modules["tools.simcuda"] = _module
    _spec.loader.exec_module(_module)
    _module.install()
