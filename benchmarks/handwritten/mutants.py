"""Plants one fault at a time in the source of the Triton functions that an op runs.

The kinds are those of `benchmarks.faults.mutations`, whose patterns fit only Inductor's own lines.
Here they are edits of a function's syntax tree.

Whether a mutant is wrong at all is decided without acccheck's verdict. It runs beside the unchanged
kernel on two inputs, the example and an uneven one. It is `wrong` if it goes outside a tensor, or
if the error of a result or gradient against the float64 reference is over three times the unchanged
kernel's, and over the floor below. The rest are `equivalent`, or `invalid` if they raise or hang.
"""

import ast
import contextlib
import copy
import inspect
import linecache
import random
import signal
import sys
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from acccheck.base.errors import OutOfBoundsError
from acccheck.interpreter import language, programs
from benchmarks.faults.mutations import FACTORS, KINDS

from .catalogue import Inputs, Op
from .checkers import values

# A relative error in the L2 norm: about a hundred roundings of float32, and two of bfloat16.
_FLOORS = {torch.float32: 1e-5, torch.bfloat16: 2**-7}
_MOST_SECONDS = 10  # of CPU time for both inputs; an edit of a loop may never end
_OPERATORS: dict[type, type] = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult},
    **{ast.BitAnd: ast.BitOr, ast.FloorDiv: ast.Mod, ast.Mod: ast.FloorDiv},
    **{ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt},
    **{ast.Eq: ast.NotEq, ast.NotEq: ast.Eq},
}
_FUNCTIONS = {"maximum": "minimum", "minimum": "maximum", "max": "min", "sum": "max"}
_FUNCTIONS |= {"exp": "exp2", "exp2": "exp", "log": "log2", "sqrt": "rsqrt", "rsqrt": "sqrt"}


def _edits(node: Any) -> Iterator[tuple[str, str]]:
    """Each kind of fault that fits the node, with the text that replaces it."""
    text = ast.unparse

    def changed(**fields: Any) -> str:
        return text(type(node)(**vars(node) | fields))

    if isinstance(node, ast.BinOp | ast.AugAssign) and type(node.op) in _OPERATORS:
        yield "operator", changed(op=_OPERATORS[type(node.op)]())
    if isinstance(node, ast.Compare) and type(node.ops[0]) in _OPERATORS:
        yield "mask", changed(ops=[_OPERATORS[type(node.ops[0])]()])
        if isinstance(node.ops[0], ast.Lt):
            yield "mask", f"{text(node)} - 1"
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        is_whole = type(node.value) is int or not node.value
        yield "constant", repr(node.value + 1 if is_whole else node.value * 0.9)
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return
    name, args = node.func.attr, node.args
    if name in _FUNCTIONS:
        yield "operator", changed(func=ast.Attribute(node.func.value, _FUNCTIONS[name]))
    if name == "where":
        yield "mask", text(args[1])
    if name in ("load", "store") and any(each.arg == "mask" for each in node.keywords):
        yield "mask", changed(keywords=[k for k in node.keywords if k.arg not in ("mask", "other")])
    if name in ("load", "store") and isinstance(args[0], ast.BinOp):
        yield "index", changed(args=[args[0].left, *args[1:]])
        yield "index", changed(args=[_parsed(f"{text(args[0])} + 1"), *args[1:]])
    if name in ("store", "atomic_add") and len(args) > 1:
        yield "store", "None"
        for factor in (*FACTORS, 1.03):
            scaled = _parsed(f"({text(args[1])}).to(tl.float32) * {factor}")
            yield "scale", changed(args=[args[0], scaled, *args[2:]])


def _parsed(text: str) -> Any:
    (statement,) = ast.parse(text).body
    return statement.value if isinstance(statement, ast.Expr) else statement


@dataclass(frozen=True)
class Mutant:
    jitted: Any
    kind: str
    line: int
    old: str
    new: str
    position: int  # of the node, in the order of `ast.walk`

    @contextlib.contextmanager
    def planted(self) -> Iterator[None]:
        function = self.jitted.fn
        tree = copy.deepcopy(_tree(function))
        target = list(ast.walk(tree))[self.position]
        new = _parsed(self.new)

        class Replacing(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> Any:
                return new if node is target else self.generic_visit(node)

        source = ast.unparse(Replacing().visit(tree)) + "\n"
        file = f"<{function.__name__}, with {self.new}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        defined: dict[str, Any] = {}
        exec(compile(source, file, "exec"), function.__globals__, defined)
        with mock.patch.object(self.jitted, "fn", defined[function.__name__]):
            yield


def _tree(function: Callable[..., Any]) -> Any:
    lines, first = inspect.getsourcelines(function)
    (tree,) = ast.parse(textwrap.dedent("".join(lines))).body
    tree.decorator_list = []  # type: ignore[attr-defined]
    return ast.increment_lineno(tree, first - 1)


def mutants(op: Op, dtype: torch.dtype, seed: int) -> list[Mutant]:
    """Those on the lines that the example runs, shuffled so that the kinds take turns."""
    jitted, lines, interpreted = {}, set(), language.interpreted

    def noting(function: Any) -> Any:
        if not function.fn.__module__.startswith("triton."):
            jitted[function.fn] = function
        return interpreted(function)

    def trace(frame: Any, event: str, argument: Any) -> Any:
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return trace if any(frame.f_globals is own.__globals__ for own in jitted) else None

    with contextlib.ExitStack() as stack:
        for module in (language, programs):
            stack.enter_context(mock.patch.object(module, "interpreted", noting))
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(trace)
        values(op.kernel, op.example(Inputs(dtype)))
    by_kind: dict[str, list[Mutant]] = {kind: [] for kind in KINDS}
    for function, kernel in jitted.items():
        tree = _tree(function)
        in_signature = set(ast.walk(tree.args))
        for position, node in enumerate(ast.walk(tree)):
            line = getattr(node, "lineno", 0)
            if (function.__code__.co_filename, line) in lines and node not in in_signature:
                for kind, new in _edits(node):
                    mutant = Mutant(kernel, kind, line, ast.unparse(node), new, position)
                    by_kind[kind].append(mutant)
    generator = random.Random(f"{seed} {op.name} {dtype}")
    turns = []
    for own in by_kind.values():
        generator.shuffle(own)
        turns += [(turn + generator.random(), mutant) for turn, mutant in enumerate(own)]
    return [mutant for _, mutant in sorted(turns, key=lambda pair: pair[0])]


class Witness:
    """Tells whether a planted mutant is wrong, from the unchanged kernel's errors."""

    def __init__(self, op: Op, dtype: torch.dtype) -> None:
        self._op = op
        self._inputs = [op.example(Inputs(dtype, odd)) for odd in (False, True)]
        self._exact = [values(op.reference, args, wide=True) for args in self._inputs]
        self._limits = [(3 * own).clamp(min=_FLOORS[dtype]) for own in self._errors()]

    def _errors(self) -> Iterator[torch.Tensor]:
        for args, exact in zip(self._inputs, self._exact, strict=True):
            pairs = zip(_on_fresh_memory(self._op.kernel, args), exact, strict=True)
            yield torch.stack([(got - truth).norm() / truth.norm() for got, truth in pairs])

    def status(self) -> str:
        signal.signal(signal.SIGVTALRM, _time_out)
        signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_SECONDS)
        try:
            pairs = zip(self._errors(), self._limits, strict=True)
            return "equivalent" if all((own <= limit).all() for own, limit in pairs) else "wrong"
        except OutOfBoundsError:
            return "wrong"
        except Exception:
            return "invalid"
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _time_out(*_: object) -> None:
    raise TimeoutError


def _on_fresh_memory(kernel: Callable[..., Any], args: Any) -> list[torch.Tensor]:
    """In this mode `torch.empty` gives NaNs, so no earlier result can fill in for a store."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return values(kernel, args)
    finally:
        torch.use_deterministic_algorithms(False)
