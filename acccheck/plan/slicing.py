"""Selects parts of a list of ops, and reads or rewrites the Python text of their calls.

A plan stores each op as text, `name = call`, so that the checker and `replay.py` run the same
lines. This is the only module that looks inside that text. Whatever changes how the planner prints
a call has to be matched here, and plans that earlier releases stored must still be understood.
"""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch._prims

from ..reference import eager, registry
from ..trace.ops import BY_ADDRESS, SCATTERS
from . import Op, Slice, code

# A call of one of `reference/eager.py`'s replacements for an op that eager cannot run.
_REPLACEMENT = re.compile(r"eager\.(\w+)\(")
_HELPERS = ("eager.", "memory.", "registry.")
_SAME_AT_ALL_SIZES = re.compile(
    r"(aten|prims)\.(?!sym_)|(torch\.(device|tensor)|eager\.(convert_element_type|iota|fma))$"
)
_INDUCTOR_DRAWS = ("inductor_random", "inductor_randint")
_TAKE_A_SHAPE = ("view", "reshape", "expand")


# Selecting ops


def ancestors(ops: Sequence[Op], *names: str) -> tuple[Op, ...]:
    """The ops that compute these values and all that they depend on, in their original order."""
    return _walk_back(ops, names, lambda name: False)[0]


def subslice(part: Slice, outputs: Iterable[str], is_given: Callable[[str], bool]) -> Slice:
    """The part of a slice that computes `outputs` from the nearest values that are given.

    Those values become its inputs. An output is computed even if `is_given` holds for it.
    """
    outputs = tuple(outputs)
    ops, inputs = _walk_back(part.ops, outputs, lambda n: n not in outputs and is_given(n))
    return dataclasses.replace(part, inputs=inputs, ops=ops, outputs=outputs)


def earliest_output(part: Slice, outputs: Iterable[int]) -> int:
    """Of these outputs, the one that takes the fewest ops, and so lies nearest to a fault."""
    return min(outputs, key=lambda at: len(ancestors(part.ops, part.outputs[at])))


def _walk_back(
    ops: Sequence[Op], names: Iterable[str], is_given: Callable[[str], bool]
) -> tuple[tuple[Op, ...], tuple[str, ...]]:
    """The ops that are needed, and the values that they read but do not compute."""
    needed, kept = dict.fromkeys(names), []
    for op in reversed(ops):
        if op.name in needed and not is_given(op.name):
            del needed[op.name]
            needed.update(dict.fromkeys(op.uses))
            kept.append(op)
    return tuple(reversed(kept)), tuple(needed)


# Running them


def function_of(part: Slice, device: str) -> Callable[..., Any]:
    """The slice as an eager function of its inputs and then its symbols."""
    return code.define(code.reference_source(part), code.namespace(device))["reference"]  # type: ignore[no-any-return]


def all_values(part: Slice, inputs: Sequence[Any], device: str) -> dict[str, Any]:
    """Runs the slice, and returns its arguments and every op's result by name."""
    names = (*part.inputs, *part.symbols, *(op.name for op in part.ops))
    function = function_of(dataclasses.replace(part, outputs=names), device)
    return dict(zip(names, function(*inputs), strict=True))


def scope_of(part: Slice, device: str) -> dict[str, Any]:
    """The globals in which the slice's ops can be run one at a time."""
    return code.define("\n".join(part.subgraphs), code.namespace(device))


def execute(op: Op, scope: dict[str, Any]) -> Any:
    """Runs one op in `scope`, binds its result there and returns it."""
    exec(compile(ast.Module([statement(op)], []), "<op>", "exec"), scope)
    return scope.setdefault(op.name, None)


def statement(op: Op) -> ast.stmt:
    """Parses the op as `name = call`, unless the call is a statement itself, as `x[0] = y` is."""
    parsed = ast.parse(op.call).body[0]
    return ast.parse(f"{op.name} = {op.call}").body[0] if isinstance(parsed, ast.Expr) else parsed


# Reading their calls


def names_in(*texts: str) -> set[str]:
    """Every word in these pieces of Python, which includes all the variables that they name."""
    return set(re.findall(r"\w+", " ".join(texts)))


def called_subgraphs(ops: Iterable[Op], subgraphs: Collection[str]) -> tuple[str, ...]:
    """Of these `def` statements, those that the ops call, directly or through another.

    A subgraph must be listed after those that it calls.
    """
    names, kept = names_in(*(op.call for op in ops)), []
    for source in reversed(list(subgraphs)):
        _, name, *rest = re.findall(r"\w+", source)
        if name in names:
            names.update(rest)
            kept.append(source)
    return tuple(reversed(kept))


def user_kernels(ops: Iterable[Op]) -> list[str]:
    """The names of the user's Triton kernels whose registered references the ops call."""
    return registry.named_in(" ".join(op.call for op in ops))


def scatters(ops: Iterable[Op]) -> bool:
    """Whether one of the ops stores at indices that it is given, which may repeat."""
    names = (op.target.split(".")[1].removesuffix("_") for op in ops if "." in op.target)
    return not SCATTERS.isdisjoint(names)


def drawn_values(ops: Iterable[Op]) -> tuple[str, ...]:
    """The names of the ops that reproduce Inductor's random numbers."""
    called = ((op.name, _REPLACEMENT.match(op.call)) for op in ops)
    return tuple(name for name, call in called if call and call[1] in _INDUCTOR_DRAWS)


def reads_storage(ops: Iterable[Op]) -> bool:
    """Whether an op may read beyond a tensor's own elements, so that layouts must not change."""
    return any(word.removesuffix("_") in BY_ADDRESS for op in ops for word in names_in(op.call))


def needs_inductor(text: str) -> bool:
    """Whether this Python names one of the prims that exist only once Inductor is imported."""
    return any(not hasattr(torch._prims, name) for name in re.findall(r"\bprims\.(\w+)", text))


def tuple_item(op: Op) -> tuple[str, int] | None:
    """The name and the index, if the op only picks one result of another, as `topk[1]` does."""
    item = re.fullmatch(r"(\w+)\[(\d+)\]", op.call)
    return (item[1], int(item[2])) if item else None


def copied_value(op: Op) -> str | None:
    """The value that a `copy_` writes over a whole tensor, which a slice prints as `x.to(...)`."""
    source = re.match(r"(\w+)\.to\(", op.call) if op.target == "aten.copy_.default" else None
    return source[1] if source else None


def can_compile(op: Op) -> bool:
    """Whether the op can be compiled apart from its graph and still be compared with eager.

    Random numbers depend on the kernel around them. A user's Triton kernel, and a replacement for
    a whole pattern, are no single ATen call.
    """
    replacement = _REPLACEMENT.match(op.call)
    if replacement and (replacement[1] in eager.NEEDS_GENERATOR or op.target.count(".") != 2):
        return False
    return "registry." not in op.call


def can_probe(op: Op) -> bool:
    """Whether the op can also be compiled just as the reference calls it, on graph inputs.

    Inductor lowers an op on packed weights only if they are constants, and AOTAutograd refuses a
    write through `as_strided` of a whole storage.
    """
    is_packed = op.target.startswith(("mkl.", "mkldnn.", "onednn."))
    return can_compile(op) and not is_packed and "whole_storage=True" not in op.call


# Rewriting their calls


def as_lowered(op: Op) -> Op:
    """The op as Inductor was given it, where the reference calls an eager replacement."""
    replacement = _REPLACEMENT.match(op.call)
    if not replacement or eager.REPLACEMENTS.get(op.target) != replacement[1]:
        return op
    prefix = "" if op.target.startswith(("aten.", "prims.")) else "torch.ops."
    return dataclasses.replace(op, call=f"{prefix}{op.target}({op.call[replacement.end() :]}")


def standalone(op: Op, symbols: Sequence[str]) -> list[Op]:
    """The op in plain torch, for a script that runs without acccheck; empty if it cannot be.

    A mutation becomes two ops, a clone and a write to it. The `symbols` that a call names are
    added to its `uses`, since a script has them as ordinary inputs.
    """
    if not can_compile(op):
        return []
    tree = _WithoutLayouts().visit(ast.parse(as_lowered(op).call, mode="eval").body)
    calls = [(op.name, ast.unparse(tree), op.uses)]
    match tree:
        case ast.Call(
            func=ast.Attribute(attr="mutated"), args=[before, ast.Lambda() as change, *_]
        ):
            write = re.sub(r"\bit\b", op.name, ast.unparse(change.body))
            calls = [
                (op.name, f"{ast.unparse(before)}.clone()", op.uses),
                (f"{op.name}_write", write, (op.name, *op.uses)),
            ]
    if any(helper in call for _, call, _ in calls for helper in _HELPERS):
        return []
    return [
        dataclasses.replace(
            op, name=name, call=call, uses=(*uses, *(s for s in symbols if s in names_in(call)))
        )
        for name, call, uses in calls
    ]


class _WithoutLayouts(ast.NodeTransformer):
    """Drops `memory.with_strides`: in a whole function, a tensor has eager's layout anyway."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return node.args[0] if ast.unparse(node.func) == "memory.with_strides" else node


def renumbered(op: Op, old: int, new: int, *, multiples: bool, anywhere: bool = False) -> Op:
    """The op with the size `new` in place of `old`, and with `multiples` of it scaled likewise.

    Unless `anywhere` is set, only numbers in lists and first arguments change, and those of an op
    that takes a shape. Elsewhere a number is rarely a size.
    """
    tree = ast.parse(op.call)
    for node in ast.walk(tree):
        items = node.elts if isinstance(node, (ast.List, ast.Tuple)) else []
        if isinstance(node, ast.Call):
            items = node.args if anywhere or _takes_a_shape(node) else node.args[:1]
        for item in items:
            match item:
                case ast.Constant(value=int(n)) if n == old or (multiples and not n % old):
                    item.value = n // old * new if n else n
    return dataclasses.replace(op, call=ast.unparse(tree))


def reshaped(op: Op, old: Sequence[int], new: Sequence[int]) -> Op:
    """The op with the shape `new` where its call gives `old` as the shape of its result."""
    tree = ast.parse(op.call)
    for node in ast.walk(tree):
        items = node.elts if isinstance(node, (ast.List, ast.Tuple)) else []
        items = node.args if isinstance(node, ast.Call) and _takes_a_shape(node) else items
        if len(items) == len(old) and all(map(_may_be, items, old)):
            items[:] = map(ast.Constant, new)
            break
    return dataclasses.replace(op, call=ast.unparse(tree))


def _takes_a_shape(call: ast.Call) -> bool:
    return getattr(call.func, "attr", "") in _TAKE_A_SHAPE


def _may_be(item: ast.expr, size: int) -> bool:
    """Any expression may stand for the size: -1, a symbol, or a product of symbols."""
    if isinstance(item, ast.Constant):
        return item.value == size
    return not isinstance(item, (ast.List, ast.Tuple))


def sizes_to_pin(part: Slice) -> frozenset[int] | None:
    """The positions of the reference's symbols that it does more with than add and multiply.

    While those keep their values, it runs the same ops at all sizes. None if that is not known.
    """
    pinned: set[str] = set()
    for node in (node for op in part.ops for node in ast.walk(ast.parse(op.call))):
        if isinstance(node, ast.Call):
            is_plain = bool(_SAME_AT_ALL_SIZES.match(ast.unparse(node.func)))
        elif isinstance(node, ast.BinOp):
            is_plain = isinstance(node.op, (ast.Add, ast.Sub, ast.Mult))
        else:
            is_plain = not isinstance(node, (ast.IfExp, ast.Compare, ast.BoolOp))
        if not is_plain:
            names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
            pinned |= names - {"math", "min", "max"}
    if not pinned.issubset(part.symbols):
        return None
    return frozenset(len(part.inputs) + part.symbols.index(name) for name in pinned)
