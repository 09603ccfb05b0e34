"""The references that users give for their own Triton kernels, autograd Functions and custom ops.

Here are the table, the rule by which a reference gets its arguments, and its judge. `live/` applies
them to eager calls, and a plan applies them to a kernel in a graph, through `user_kernel`.
"""

from __future__ import annotations

import inspect
import re
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..base.errors import reraise_interrupt
from ..base.skips import Reason, Skip
from ..verdict import Judge, Verdict
from ..verdict.handwritten import judge_handwritten


@dataclass(eq=False)
class Registration:
    """A reference, with the name of what it is for."""

    name: str
    reference: Callable[..., object]
    source: str | None = None  # where that is defined, as file:line
    overwrites: Collection[str] = ()
    last_run: float = 0.0  # by `time.monotonic`

    def parameters(self) -> list[str] | None:
        """The names of the reference's parameters. None if it takes any, or does not say."""
        try:
            parameters = inspect.signature(self.reference).parameters.values()
        except ValueError:  # a builtin
            return None
        if any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters):
            return None
        return [parameter.name for parameter in parameters]

    def taken(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the arguments that the reference takes by name."""
        names = self.parameters()
        return {name: x for name, x in arguments.items() if names is None or name in names}

    def run(self, /, *args: Any, **kwargs: Any) -> object:
        self.last_run = time.monotonic()
        return self.reference(*args, **kwargs)


class HandwrittenJudge(Judge):
    """For a registered reference, which says what to compute and not where to round."""

    def __call__(self, inputs: Sequence[Any], actual: Any) -> Verdict:
        if self.tolerances or self.comparator:
            return super().__call__(inputs, actual)
        return judge_handwritten(self.reference, inputs, actual, self.max_bytes)


# By the Function, the op, or the kernel's name: its bare name, or with its module before it.
_references: dict[Hashable, Registration] = {}


def add(key: Hashable, registration: Registration) -> None:
    if not callable(registration.reference):
        raise TypeError(
            f"the reference of {registration.name} must be a function, "
            f"not {registration.reference!r}"
        )
    _references.pop(key, None)
    _references[key] = registration


def register_reference(name: str) -> Callable[[Callable[..., object]], None]:
    """The decorator with which a dump's `replay.py` gives its kernel a reference."""
    return lambda reference: add(name, Registration(name, reference))


def is_empty() -> bool:
    return not _references


def find(key: Hashable) -> Registration | None:
    return _references.get(key)


def lookup(name: str) -> Registration:
    """A plan knows a kernel by its bare name. Of several such kernels, the latest counts."""
    for key, registration in reversed(_references.items()):
        if isinstance(key, str) and registration.name == name:
            return registration
    raise Skip(Reason.USER_KERNEL)


def unused_since(moment: float) -> list[Registration]:
    return [each for each in _references.values() if each.last_run < moment]


def kernel_function(kernel: Any) -> Any:
    # Autotuning and heuristics each wrap the kernel once more.
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel


def named_in(code: str) -> list[str]:
    """The kernels whose references a slice's code calls."""
    return list(dict.fromkeys(re.findall(r"registry\.user_kernel\('(\w+)'", code)))


def written_argument(code: str) -> str | None:
    """The name of the kernel's argument whose new value one line of a slice computes."""
    found = re.search(r"registry\.user_kernel\(.*\)\['(\w+)'\]", code)
    return found[1] if found else None


def user_kernel(name: str, written: list[str], /, **arguments: Any) -> dict[str, torch.Tensor]:
    """What the reference leaves in the arguments that the kernel writes."""
    registration = lookup(name)
    copies = {id(arguments[key]): arguments[key].clone() for key in written}
    arguments = {key: copies.get(id(value), value) for key, value in arguments.items()}
    try:
        registration.run(**registration.taken(arguments))
    except Exception as error:
        reraise_interrupt(error)
        raise Skip(Reason.NO_REFERENCE, f"the one registered raised {error!r}") from None
    return {key: arguments[key] for key in written}
