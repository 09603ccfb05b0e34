"""Rewrites a kernel's Python so that running it means what compiling it would.

The rewritten calls and operators go through the helpers below, which follow Triton's compiler.
Triton's interpreter instead patches the whole language before each call, and leaves `not`, `and`
and `or` with Python's meaning, which is wrong for blocks. The builtins whose meaning is not in
the builder, such as loops and reductions, are replaced by the functions at the end.
"""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from . import libdevice, reductions
from .builder import SEMANTIC, numbers, plain

_Function = Callable[..., Any]

# Keeps the helpers apart from the kernel's own names.
_PREFIX = "_interpreter_"


def _call(helper: str, *args: ast.expr) -> ast.expr:
    name = ast.copy_location(ast.Name(_PREFIX + helper, ast.Load()), args[0])
    return ast.copy_location(ast.Call(name, list(args), []), args[0])


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        helper = "assigned_each" if isinstance(node.targets[0], ast.Tuple) else "assigned"
        node.value = _call(helper, self.visit(node.value))
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if node.value is not None:
            constant = "constexpr" in ast.unparse(node.annotation)
            node.value = _call("plain" if constant else "assigned", self.visit(node.value))
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute):
            node.func = _call("member", node.func.value, ast.Constant(node.func.attr))
        else:
            node.func = _call("callee", node.func)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        return _call("value", node.value) if node.attr == "value" else node

    def visit_BinOp(self, node: ast.BinOp | ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left = node.left if isinstance(node.left, ast.Constant) else _call("plain", node.left)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return self.visit_BinOp(node)
        links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
        tests: list[ast.expr] = [
            ast.copy_location(ast.Compare(copy.deepcopy(left), [op], [right]), node)
            for left, op, right in links
        ]
        return self.visit_BoolOp(ast.BoolOp(ast.And(), tests))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("not", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_If(self, node: ast.If | ast.IfExp | ast.While | ast.Assert) -> ast.AST:
        self.generic_visit(node)
        node.test = _call("truth", node.test)
        return node

    visit_IfExp = visit_While = visit_Assert = visit_If

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        nothing = ast.arguments([], [], None, [], [], None, [])
        thunks = [ast.copy_location(ast.Lambda(nothing, x), x) for x in node.values]
        return _call("and" if isinstance(node.op, ast.And) else "or", *thunks)


def _definition(function: Any) -> ast.FunctionDef:
    """The function's tree, without what is evaluated where it is defined."""
    lines, first = inspect.getsourcelines(function)
    start = next(i for i, line in enumerate(lines) if line.lstrip().startswith("def "))
    (definition,) = ast.parse(textwrap.dedent("".join(lines[start:]))).body
    assert isinstance(definition, ast.FunctionDef)
    ast.increment_lineno(definition, first + start - 1)
    definition.returns = None
    definition.args.defaults = []
    definition.args.kw_defaults = [None] * len(definition.args.kwonlyargs)
    for parameter in ast.walk(definition.args):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    return definition


def _rewrite(function: Any) -> _Function:
    """The function, calling helpers where Triton differs from Python. Tracebacks keep its lines."""
    scope = {_PREFIX + name: helper for name, helper in _HELPERS.items()}
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    scope.update(zip(function.__code__.co_freevars, cells, strict=True))
    definition = _Rewriter().visit(_definition(function))
    module: Any = ast.parse(f"def enclose({', '.join(scope)}): return {definition.name}")
    module.body[0].body.insert(0, definition)
    code = compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec")
    defined: dict[str, Any] = {}
    exec(code, function.__globals__, defined)
    rewritten = defined["enclose"](**scope)
    rewritten.__defaults__ = function.__defaults__
    rewritten.__kwdefaults__ = function.__kwdefaults__
    return rewritten


def interpreted(jitted: Any) -> _Function:
    """A `@triton.jit` function as one that Python can call on the interpreter's tensors."""
    attributes = vars(jitted.fn)
    if __name__ not in attributes:
        body = _rewrite(jitted.fn)

        @functools.wraps(body)
        def call(*args: Any, **kwargs: Any) -> Any:
            return body(*map(plain, args), **{name: plain(x) for name, x in kwargs.items()})

        attributes[__name__] = call
    return attributes[__name__]


def _callee(function: Any) -> Any:
    function = plain(function)
    if isinstance(function, FunctionType | type):
        return _replacement(function)
    if isinstance(function, (InterpretedFunction, JITFunction)):
        return interpreted(function)
    if isinstance(function, MethodType):
        return MethodType(_callee(function.__func__), function.__self__)
    if function is min or function is max:
        return functools.partial(_extreme, function)
    return function


def _member(owner: Any, name: str) -> Any:
    owner = plain(owner)
    if not isinstance(owner, tl.tensor):
        return _callee(getattr(owner, name))
    member = getattr(tl, name, None) or getattr(tl.tensor, name)
    return MethodType(_callee(member), owner)


@functools.cache
def _replacement(function: Any) -> Any:
    module = function.__module__ or ""
    if function in _REPLACEMENTS:
        return _REPLACEMENTS[function]
    if module.startswith("triton.") and module.endswith(".libdevice"):
        return libdevice.function(function.__name__)
    if module.startswith("triton.") and function.__name__.startswith("gdc_"):
        return lambda: None  # Orders overlapping launches; here none overlap.
    if not tl.core.is_builtin(function):
        return function
    if module.startswith("triton."):
        return functools.partial(function, _semantic=SEMANTIC)
    # Other packages' builtins, such as Inductor's, count on constants being wrapped.
    return lambda *args, **kwargs: function(*map(_wrapped, args), **kwargs, _semantic=SEMANTIC)


def _wrapped(value: Any) -> Any:
    return value if isinstance(value, tl.tensor | tl.constexpr) else tl.constexpr(value)


def _assigned(value: Any) -> Any:
    """Assignment turns a number into a tensor."""
    if type(value) is tl.tensor:
        return value
    value = plain(value)
    return SEMANTIC.to_tensor(value) if isinstance(value, int | float) else value


def _truth(value: Any) -> bool:
    if not isinstance(value, tl.tensor):
        return bool(value)
    if value.handle.data.size != 1:
        raise reductions.BranchOnBlock(f"a block of type {value.type} is not a condition")
    return bool(numbers(value.handle).item())


def _not(value: Any) -> Any:
    return SEMANTIC.not_(value) if isinstance(value, tl.tensor) else not value


def _logical(combine: _Function, decisive: bool, *operands: Callable[[], Any]) -> Any:
    """`and` and `or`: constants cut the evaluation short, and tensors combine by element."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) is decisive:
            return value
    return functools.reduce(combine, tensors) if tensors else value


def _extreme(builtin: _Function, *values: Any) -> Any:
    if not any(isinstance(value, tl.tensor) for value in values):
        return builtin(*map(plain, values))
    return functools.reduce(_callee(tl.minimum if builtin is min else tl.maximum), values)


def _static_range(arg1: Any, arg2: Any = None, step: Any = None) -> range:
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    return range(start, stop, 1 if step is None else step)


def _range(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **__: Any) -> Iterator[Any]:
    """A loop's counter is a tensor, as wide as its bounds."""
    types = [_assigned(bound).dtype for bound in (arg1, arg2, step) if bound is not None]
    dtype = functools.reduce(SEMANTIC.integer_promote_impl, types, tl.int32)
    return (SEMANTIC.scalar_constant(i, dtype) for i in _static_range(arg1, arg2, step))


class StaticAssertError(AssertionError):
    """A `tl.static_assert` failed, so the kernel would not have compiled with these constants."""


def _static_assert(cond: Any, msg: Any = "") -> None:
    if not _truth(cond):
        raise StaticAssertError(f"tl.static_assert failed: {plain(msg)}")


def _combining(operation: _Function) -> _Function:
    """A reduction or a scan, given its combine function as one that Python can call."""

    def call(input: Any, axis: Any, combine_fn: Any, *args: Any, **kwargs: Any) -> Any:
        return operation(input, axis, _callee(combine_fn), *args, **kwargs)

    return call


_ALIGNMENT_HINTS = (tl.multiple_of, tl.max_contiguous, tl.max_constancy)
_REPLACEMENTS: dict[Any, _Function] = {
    range: _range,
    tl.range: _range,
    tl.static_range: _static_range,
    tl.static_assert: _static_assert,
    tl.reduce: _combining(reductions.reduce),
    tl.core._reduce_with_indices: _combining(reductions.reduce_with_indices),
    tl.associative_scan: _combining(reductions.associative_scan),
    tl.inline_asm_elementwise: libdevice.inline_asm_elementwise,
    # Hints to the compiler.
    tl.condition: lambda arg1, disable_licm=False: arg1,
    **dict.fromkeys(_ALIGNMENT_HINTS, lambda input, values: input),
}
_HELPERS: dict[str, _Function] = {
    "and": functools.partial(_logical, SEMANTIC.logical_and, False),
    "assigned": _assigned,
    "assigned_each": lambda values: [_assigned(value) for value in values],
    "callee": _callee,
    "member": _member,
    "not": _not,
    "or": functools.partial(_logical, SEMANTIC.logical_or, True),
    "plain": plain,
    "truth": _truth,
    "value": lambda owner: getattr(owner, "value", owner),
}
