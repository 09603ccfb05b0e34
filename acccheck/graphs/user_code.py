"""The user's line of code behind an FX node."""

from __future__ import annotations

import os
import re
from functools import lru_cache
from typing import NamedTuple

import torch
from torch.fx import Node

_FRAME = re.compile(r'File "(.*)", line (\d+)(?:, in .*)?(?:\n(?!\s*File ")[ \t]*(.*))?')
_TORCH = os.path.dirname(torch.__file__) + os.sep


class UserCode(NamedTuple):
    """Where a node came from. A field is empty if Dynamo did not record it."""

    source: str = ""  # file:line
    code: str = ""  # the text of that line
    module: str = ""  # such as "self.layers.0 (Linear)"


def origin(node: Node) -> UserCode:
    source, code = _innermost(node.meta.get("stack_trace") or "")
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return UserCode(source, code, _module(*list(stack.values())[-1]) if stack else "")


@lru_cache(maxsize=1024)
def _innermost(trace: str) -> tuple[str, str]:
    """The innermost frame outside torch; inside it, if torch's own module was compiled."""
    frames = _FRAME.findall(trace)
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    if not frames:
        return "", ""
    file, line, code = frames[-1]
    return f"{file}:{line}", code.strip()


def module_path(text: str) -> str:
    """From `UserCode.module`, the name that `named_modules` gives; empty for the model itself."""
    return re.sub(r"^(self\b|fn\b|args\[0])\.?(_orig_mod\.?)?", "", text.rpartition(" (")[0])


def _module(path: str, kind: type | str) -> str:
    path = re.sub(r"\._modules\['(.*?)'\]", r".\1", path)
    path = re.sub(r"^[LG]\['(.*?)'\]", r"\1", path)
    # Dynamo calls one of torch's own modules, such as a Sequential, from a function of its own.
    path = re.sub(r"^fn\.__self__\b", "self", path)
    return f"{path} ({getattr(kind, '__name__', kind)})"
