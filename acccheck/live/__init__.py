"""Checks the user's own kernels, Functions and custom ops as the job calls them, on its inputs.

This file has `register_reference`, and the places at which a call that has a reference is seen.
`comparison.py` judges one such call.

Each place lies below what Dynamo traces, so a registration changes no compiled graph. The real code
runs once, on the caller's thread and arguments. A Triton kernel that Inductor's wrapper launches
passes none of these places: the kernel check sees it, with the same reference and verdict.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch._library.utils import fill_defaults
from torch.autograd.function import _is_setup_context_defined

from ..base.patching import Patch, PatchSet
from ..base.skips import Reason, Skip
from ..base.sources import owner_of, shorten
from ..graph_check.beside import route_backward
from ..reference import registry
from ..reference.registry import Registration
from .comparison import Arguments, LiveCall, begin, untraced

_Function = Callable[..., Any]
# Below autograd and the dispatch modes, and above every backend. Hardly any op has a kernel there.
_ABOVE_BACKENDS = torch._C.DispatchKey.BackendSelect

_TORCHS_APPLY = vars(torch._C._FunctionBase)["apply"]

_ops: dict[str, tuple[Any, torch.library.Library]] = {}  # by the name of the op's autograd node


def register_reference(
    kernel: Any, reference: _Function | None = None, *, overwrites: Collection[str] = ()
) -> Any:
    """Has each call of `kernel` checked against `reference`, while checking is on.

    `kernel` is a `@triton.jit` kernel or the name of one, an `autograd.Function`, or a custom op.
    The reference is plain PyTorch, and takes by name whichever of the arguments it needs.

    - A kernel's reference does the work of the whole grid, and writes to the same tensors.
    - That of a Function or an op returns its results, and autograd gives the gradients. If its
      parameters have other names, it gets the arguments in order.

    `overwrites` names the arguments that the real code may use as scratch space, and
    "grad_output" for the incoming gradients. Without `reference`, this is a decorator.
    """
    key, name, code = _intercept(kernel)
    source = shorten(owner.source) if (owner := owner_of(code)) else None
    names = (overwrites,) if isinstance(overwrites, str) else tuple(overwrites)

    def register(function: _Function) -> _Function:
        registry.add(key, Registration(name, function, source, names))
        return function

    return register if reference is None else register(reference)


def _intercept(target: Any) -> tuple[Hashable, str, Any]:
    """Makes the target's calls pass by here. Returns its key, its name, and its code."""
    if isinstance(target, type) and issubclass(target, torch.autograd.Function):
        _FUNCTION_PATCH.install()
        return target, target.__name__, inspect.unwrap(target.forward)
    op = getattr(target, "_opoverload", None) or getattr(target, "default", target)
    if isinstance(op, torch._ops.OpOverload) and op.namespace not in ("aten", "prims"):
        node = f"GeneratedBackwardFor_{op.namespace}_{op._opname}_{op._overloadname}"
        if _ops.get(node, [None])[0] is not op:
            library = torch.library.Library(op.namespace, "IMPL")
            call = functools.partial(_call_op, op)
            library.impl(op, call, _ABOVE_BACKENDS.name, with_keyset=True)
            _ops[node] = op, library
        _FUNCTION_PATCH.install()
        return op, op.name(), target
    function = registry.kernel_function(target)
    if not isinstance(target, str) and (function is target or not inspect.isfunction(function)):
        expected = "a Triton kernel or its name, an autograd.Function or a custom op"
        raise TypeError(f"expected {expected}, not {target!r}")
    _KERNEL_PATCHES.install()
    if isinstance(target, str):
        return target, target, None
    return _full_name(function), function.__name__, function


def _full_name(function: _Function) -> str:
    return f"{function.__module__}.{function.__qualname__}"


# For a function that calls the user's code, which Dynamo must treat as it would without us.
_transparent = functools.partial(untraced, with_callees=False)


_timing = threading.local()


def _unchecked(bench: _Function) -> _Function:
    """A check inside an autotuner's timing would change which config it takes."""

    @untraced
    def timed(*args: Any, **kwargs: Any) -> Any:
        _timing.is_on = True
        try:
            return bench(*args, **kwargs)
        finally:
            _timing.is_on = False

    return timed


def _checked_launch(run: _Function) -> _Function:
    @untraced
    def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = None
        if not (getattr(_timing, "is_on", False) or kwargs.get("warmup")):
            key = name if registry.find(name := _full_name(kernel.fn)) else kernel.fn.__name__
            call = begin(key, lambda: ({}, _named(kernel.fn, args, kwargs)))
        with call.watching() if call else contextlib.nullcontext():
            result = run(kernel, *args, **kwargs)
        if call:
            call.check_results(None)
        return result

    return launch


@_transparent
def _call_op(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = begin(op, lambda: _op_arguments(op, args, kwargs))
    result = op.redispatch(keys.remove(_ABOVE_BACKENDS), *args, **kwargs)
    if call:
        call.check_results(result)
    return result


@_transparent
def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for torch's own, and Dynamo knows it by this name."""
    call = _begin_function(function, args, kwargs)
    result = _TORCHS_APPLY(function, *args, **kwargs)
    if call:
        _end_function(call, function, result)
    return result


@untraced
def _begin_function(function: Any, args: Sequence[Any], kwargs: Any) -> LiveCall | None:
    if function.__name__ in _ops:
        # Torch makes a Function for each custom op, whose last argument holds the keywords.
        op = _ops[function.__name__][0]
        return begin(op, lambda: _node_arguments(op, args), backward=True)
    return begin(function, lambda: _function_arguments(function, args, kwargs))


@untraced
def _end_function(call: LiveCall, function: Any, result: Any) -> None:
    if function.__name__ not in _ops:
        call.check_results(result)
    if node := call.wait_for_backward(result, function._backward_cls):
        route_backward(node, functools.partial(_run_backward, call))


@_transparent
def _run_backward(call: LiveCall, method: _Function, node: Callable[[], Any], *args: Any) -> Any:
    tangents = call.copy_tangents(args)
    gradients = method(node(), *args)
    call.check_gradients(tangents, gradients)
    return gradients


def _named(function: _Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All the arguments by name, in order. A launch's keywords for the compiler are left out."""
    signature = inspect.signature(function)
    bound = signature.bind(*args, **{k: x for k, x in kwargs.items() if k in signature.parameters})
    bound.apply_defaults()
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        if signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            named |= {f"{name}[{at}]": each for at, each in enumerate(value)}
        elif signature.parameters[name].kind is not inspect.Parameter.VAR_KEYWORD:
            named[name] = value
    return named


def _function_arguments(function: Any, args: Sequence[Any], kwargs: Any) -> Arguments:
    context = [] if _is_setup_context_defined(function.setup_context) else [None]
    return _named(functools.partial(function.forward, *context), args, kwargs), {}


def _op_arguments(op: Any, args: Sequence[Any], kwargs: Any) -> Arguments:
    args, kwargs = fill_defaults(op._schema, args, kwargs)
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, args, strict=False)), kwargs


def _node_arguments(op: Any, args: Sequence[Any]) -> Arguments:
    if not hasattr(args[-1], "keyword_only_args"):
        raise Skip(Reason.GRADIENTS, "the op takes or returns a list of tensors")
    return _op_arguments(op, args[:-1], args[-1].keyword_only_args)


_KERNEL_PATCHES = PatchSet(
    [
        Patch("triton.runtime.jit:JITFunction.run", _checked_launch),
        Patch("triton.runtime.interpreter:InterpretedFunction.run", _checked_launch),
        Patch("triton.runtime.autotuner:Autotuner._bench", _unchecked),
    ]
)
# In older versions `Function.apply` is Python that calls its base class's. A patch there also sees
# `op = Norm.apply` that was bound before the registration.
_IS_IN_CPP = vars(torch.autograd.Function)["apply"] is _TORCHS_APPLY
_OWNER = "Function" if _IS_IN_CPP else "_SingleLevelFunction"
_FUNCTION_PATCH = PatchSet(
    [Patch(f"torch.autograd.function:{_OWNER}.apply", lambda _: classmethod(apply))]
)
