"""Prints a subject as Python: the text that a trial runs, and the final `repro.py`.

Shortens a function's text without changing the order of its side effects.

Prints the data of an input block: seeded where possible, so that no weights or data leak.

`--emit-test`: a repro as a test in the style of PyTorch's `test/inductor`.
"""

from __future__ import annotations

import ast
import dataclasses
import enum
import itertools
import re
import string
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...base import devices
from ...dumps.graph_dump import NO_BACKWARD, ONES, Subject
from ...plan.slicing import needs_inductor, statement
from ...trace.printer import definition
from .evaluation import EagerFacts, InputBlock, namespace

_WIDTH = 100  # columns


def renamed(statements: Sequence[ast.stmt], names: Mapping[str, str]) -> list[ast.stmt]:
    for node in (node for line in statements for node in ast.walk(line)):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
    return list(statements)


def inlined(statements: Sequence[ast.stmt], effects: Collection[str]) -> list[str]:
    """Inlines each value that is read only once, as far as the line has room.

    `effects` names the assignments that have a side effect. No value moves past one of those.
    """
    reads = Counter(node.id for line in statements for node in _loads(line))
    done: list[ast.stmt] = []
    movable: dict[str, ast.Assign] = {}
    for line in statements:
        name = _assigned(line)
        is_effect = not name or name in effects
        if isinstance(line, ast.Assign) and name and not reads[name]:
            line = ast.Expr(line.value)
        for node in _loads(line):
            source = movable.get(node.id)
            if source and len(f"    {_text(line)}{_text(source.value)}") <= _WIDTH:
                _Replace(node, source.value).visit(line)
                done.remove(source)
        done.append(line)
        if is_effect:
            movable.clear()
        elif reads[name] == 1 and isinstance(line, ast.Assign):
            movable[name] = line
    return [_text(line) for line in done]


def _text(node: ast.AST) -> str:
    text = ast.unparse(node)
    bare = (
        isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple) and node.value.elts[1:]
    )
    return f"return {text[8:-1]}" if bare and text.startswith("return (") else text


def _assigned(line: ast.stmt) -> str:
    match line:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return ""


def _loads(line: ast.stmt) -> list[ast.Name]:
    names = (node for node in ast.walk(line) if isinstance(node, ast.Name))
    return [name for name in names if isinstance(name.ctx, ast.Load)]


class _Replace(ast.NodeTransformer):
    def __init__(self, old: ast.Name, new: ast.expr) -> None:
        self._old, self._new = old, new

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._new if node is self._old else node


INPUTS = "repro_inputs.pth"
MAX_LINES = 30

_HEADER = "# torch.compile disagrees with eager: exits 1 on the bug, and 0 once it is fixed."
_DEFINITIONS = {
    "math": "import math",
    "operator": "import operator",
    "inf": "from math import inf",
    "nan": "from math import nan",
    "torch": "import torch",
    "aten": "aten = torch.ops.aten",
    "prims": "prims = torch.ops.prims",
}


class Aspect(str, enum.Enum):
    """The kind of thing that is wrong. Shrinking keeps to one, lest it drift to another bug."""

    VALUES = "values"
    ALIASING = "aliasing"
    ZERO_SIGN = "sign of zero"
    FINITE = "NaNs and infinities"
    RAISES = "whether it raises"


class TritonSetup(enum.Enum):
    """How the script gets Triton kernels for CPU tensors, if it needs them."""

    NATIVE = ()
    STOCK = (
        "import os",
        'os.environ["TRITON_INTERPRET"] = "1"  # these 4 lines and cpu_backend run Triton on a CPU',
        "import torch._inductor.runtime.triton_helpers, torch.utils._triton",
        "torch._inductor.runtime.triton_helpers.set_driver_to_cpu = lambda: None",
        'torch.utils._triton.triton_hash_with_backend = lambda: "interpreter"',
    )
    CORRECTED = (
        "# A Triton kernel is wrong. On a GPU, move the inputs there and drop the next two lines.",
        "import os",
        'os.environ["ACCCHECK_INTERPRET"] = "1"  # Triton on a CPU, if acccheck is installed',
    )


@dataclass(frozen=True)
class Observation:
    """One thing to compare with eager: an expression over the inputs and `out`."""

    aspect: Aspect
    expression: str
    output: str = ""  # the op that makes it, for an output


class Script:
    """Prints one candidate, for a trial or for people.

    Both texts have the same `fn`, the function to compile, and nearly the same `run`, which makes
    the inputs and calls it. So what failed in a trial is what `repro.py` runs.
    """

    def __init__(self, subject: Subject, facts: EagerFacts, blocks: Sequence[InputBlock]) -> None:
        self._spec, self._values = subject.spec, subject.values
        self._facts, self._blocks = facts, blocks
        taken = {op.name for op in self._spec.ops} | set(re.findall(r"def (\w+)", self._subgraphs))
        free = (name for name in _short_names() if name not in taken)
        self._sizes = self._find_sizes()
        self._names = {name: next(free) for name in self._values if name not in self._sizes}

    def observations(self) -> list[Observation]:
        """All that a caller could see go wrong: outputs, inputs, gradients and their aliasing."""
        spec, single = self._spec, len(self._spec.outputs) == 1
        outputs = {"out" if single else f"out[{i}]": op for i, op in enumerate(spec.outputs)}
        inputs = {new: old for old, new in self._names.items() if old in self._facts.tensors}
        seen = {**outputs, **dict.fromkeys(inputs, "")}
        if spec.backward:
            seen |= {f"{new}.grad": "" for new, old in inputs.items() if old in spec.requires_grad}
        pairs = (
            pair for pair in itertools.combinations([*outputs, *inputs], 2) if pair[0] in outputs
        )
        same = "{}.untyped_storage().data_ptr() == {}.untyped_storage().data_ptr()"
        return [
            *(Observation(Aspect.VALUES, text, op) for text, op in seen.items()),
            *(Observation(Aspect.ALIASING, same.format(*p), outputs[p[0]]) for p in pairs),
            *(Observation(Aspect.ZERO_SIGN, text, op) for text, op in seen.items()),
            *(Observation(Aspect.FINITE, text, op) for text, op in seen.items()),
        ]

    def for_trial(self) -> str:
        """Text that defines `fn`, `compiled` and `run(f, *blocks)`, which returns its locals."""
        texts = [f"blocks[{index}].clone()" for index in range(len(self._blocks))]
        run = definition("run", ["f", "*blocks"], [*self._run_body(texts), "return locals()"])
        return "\n".join(
            [*self._functions(), run, f"compiled = {self._compile(TritonSetup.NATIVE)}"]
        )

    def repro(
        self, seen: Observation, rtol: float, atol: float, seed: int, setup: TritonSetup
    ) -> str:
        """The text of `repro.py`, which asserts that `seen` is the same as in eager."""
        saved = itertools.count()
        load = f"torch.load(os.path.join(os.path.dirname(__file__), {INPUTS!r}))[{{}}]"
        texts = [block.text or load.format(next(saved)) for block in self._blocks]
        body = [f"torch.manual_seed({seed})"] if any(b.seeded for b in self._blocks) else []
        result = seen.expression
        if seen.aspect is Aspect.ZERO_SIGN:
            result = f"{result}.where({result} == 0, 0).signbit()"
        if seen.aspect is Aspect.FINITE:
            result = f"{result}.isfinite()"
        body += self._run_body(texts)
        if result == "out" and body[-1].startswith("out = "):
            result = body.pop().removeprefix("out = ")
        limits = f", rtol={rtol:g}, atol={atol:g}, equal_nan=True" if rtol else ""
        body.append(f"return {result}")
        if seen.aspect is Aspect.RAISES:
            body[-1:] = ["try:", f"    {result}", "except Exception:", "    return True"]
            body.append("return False")
        sections = [
            *self._functions(),
            definition("run", ["f"], body),
            f"compiled = {self._compile(setup)}\n"
            f"torch.testing.assert_close(run(compiled), run(fn){limits})",
        ]
        sections.insert(0, "\n".join([_HEADER, *self._imports("\n".join(sections), setup)]))
        texts = [gap.join(sections) + "\n" for gap in ("\n\n\n", "\n\n", "\n")]
        return next((text for text in texts if text.count("\n") <= MAX_LINES), texts[-1])

    @property
    def _subgraphs(self) -> str:
        return "\n".join(self._spec.subgraphs)

    def _find_sizes(self) -> dict[str, tuple[str, int]]:
        """Under dynamic shapes, a number that is some tensor's size is read off that tensor."""
        tensors = {k: v for k, v in self._values.items() if isinstance(v, Tensor)}
        places = {n: (k, d) for k, v in reversed(tensors.items()) for d, n in enumerate(v.shape)}
        sizes = {k: places[v] for k, v in self._values.items() if type(v) is int and v in places}
        return sizes if self._spec.dynamic else {}

    def _functions(self) -> list[str]:
        spec = self._spec
        sizes = [f"{name} = {tensor}.size({dim})" for name, (tensor, dim) in self._sizes.items()]
        ending = f"return {', '.join(spec.outputs)}" if spec.outputs else ""
        statements = [
            *ast.parse("\n".join(sizes)).body,
            *map(statement, spec.ops),
            *ast.parse(ending).body,
        ]
        body = inlined(renamed(statements, self._names), self._facts.effects)
        main = definition("fn", self._names.values(), body)
        flags = "\n".join(devices.statements(spec.precision))
        return [*filter(None, [flags]), *map(_tidied, spec.subgraphs), main]

    def _run_body(self, texts: Sequence[str]) -> Iterator[str]:
        spec, names = self._spec, self._names
        for index, (block, text) in enumerate(zip(self._blocks, texts, strict=True)):
            if len(block.views) > 1:
                yield f"pool{index} = {text}"
                text = f"pool{index}"
            for name, view in block.views.items():
                grad = ".requires_grad_()" if name in spec.requires_grad else ""
                yield f"{names[name]} = {view.format(text)}{grad}"
        if spec.warm:
            yield f"{self._call(self._facts.tensors)}  # compiles for inputs that do not overlap"
        # Autograd lets nothing write to a leaf.
        yield f"out = {self._call(self._facts.written.intersection(spec.requires_grad))}"
        if spec.backward != NO_BACKWARD:
            loss = "{0}.sum()" if spec.backward == ONES else _RAMP
            total = f"sum({loss.format('o')} for o in out if o.requires_grad)"
            yield f"{loss.format('out') if len(spec.outputs) == 1 else total}.backward()"

    def _call(self, copied: set[str]) -> str:
        arguments = (
            f"{new}.clone()"
            if old in copied
            else new
            if old in self._facts.tensors
            else repr(self._values[old])
            for old, new in self._names.items()
        )
        spec = self._spec
        function = f"torch.autocast({spec.device!r}, {spec.autocast})(f)" if spec.autocast else "f"
        function = f"torch.no_grad()({function})" if spec.no_grad else function
        return f"{function}({', '.join(arguments)})"

    def _compile(self, setup: TritonSetup) -> str:
        options = dict(self._spec.options)
        if setup is TritonSetup.STOCK:
            options["cpu_backend"] = "triton"
        dynamic = ", dynamic=True" if self._spec.dynamic else ""
        return f"torch.compile(fn{dynamic}{f', options={options!r}' if options else ''})"

    def _imports(self, text: str, setup: TritonSetup) -> Iterator[str]:
        used = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
        yield from setup.value
        used -= {TritonSetup.STOCK: {"os", "torch"}, TritonSetup.CORRECTED: {"os"}}.get(
            setup, set()
        )
        if "os" in used:
            yield "import os"
        yield from (line for name, line in _DEFINITIONS.items() if name in used)
        if needs_inductor(text):
            yield "import torch._inductor.inductor_prims"
        if "DEVICE" in used:
            yield f"DEVICE = {self._spec.device!r}"


_RAMP = "({0}.flatten() * torch.linspace(1, 2, {0}.numel(), device={0}.device)).sum()"


def _short_names() -> Iterator[str]:
    """Names for inputs. `run` uses `f` and `o` itself, and `l` looks like 1."""
    yield from (letter for letter in string.ascii_lowercase if letter not in "fol")
    yield from (f"x{number}" for number in itertools.count())


def _tidied(source: str) -> str:
    function = ast.parse(source).body[0]
    assert isinstance(function, ast.FunctionDef)
    # By torch's convention, the name of what changes a tensor ends with an underscore.
    changes = re.findall(r"(\w+) = .*(?:_\(|_\.\w+\(|operator\.i|out=|inplace=)", source)
    old = [parameter.arg for parameter in function.args.args]
    new = dict(
        zip(old, (n for n in _short_names() if not re.search(rf"\b{n}\b", source)), strict=False)
    )
    body = inlined(renamed(function.body, new), changes)
    return definition(function.name, new.values(), body)


# Literals beyond this many numbers are unreadable, and too much of the user's data.
MAX_LITERAL = 64
# The digits that tell any two floats of so many bytes apart; 17 do for the rest.
_DIGITS = {1: 5, 2: 5, 4: 9}


def seeded_texts(data: Tensor) -> Iterator[str]:
    """Expressions for random data of this shape and dtype, the most ordinary first."""
    shape, tail = list(data.shape), _keywords(data)
    if data.dtype == torch.bool:
        yield f"torch.randint(2, {shape}{tail})"
    elif data.is_complex() or not data.numel():
        yield f"torch.{'randn' if data.numel() else 'zeros'}({shape}{tail})"
    elif data.is_floating_point():
        if data.element_size() == 1:  # float8 has no generators
            yield f"torch.randn({shape}{_keywords(data.float())}).to({data.dtype})"
            return
        yield f"torch.randn({shape}{tail})"
        low, high = float(data.min()), float(data.max())
        if low < high and high - low < torch.finfo(data.dtype).max / 2:
            yield f"torch.empty({shape}{tail}).uniform_({low:.2g}, {high:.2g})"
    else:
        low, high = int(data.long().min()), int(data.long().max())
        if data.dim() == 1 and (low, high + 1, len(data.unique())) == (0, len(data), len(data)):
            yield f"torch.randperm({len(data)}{tail})"
        else:
            yield f"torch.randint({low}, {min(high + 1, 2**63 - 1)}, {shape}{tail})"


def literal_texts(data: Tensor) -> Iterator[str]:
    """Expressions for this very data, rounded first, if it is small or all one value."""
    flat, tail = data.flatten(), _keywords(data, inferred=True)
    bits = flat.view(torch.uint8).view(len(flat), data.element_size())
    if len(flat) > 1 and not data.is_complex() and (bits == bits[0]).all():
        yield f"torch.full({list(data.shape)}, {flat[0].item()!r}{tail})"
    elif 0 < data.numel() <= MAX_LITERAL:
        digits = (2, _DIGITS.get(data.element_size(), 17))
        yield from dict.fromkeys(f"torch.tensor({_nested(data.tolist(), n)}{tail})" for n in digits)


def filled(blocks: Sequence[InputBlock], seed: int, device: str) -> tuple[InputBlock, ...]:
    """The blocks with the data that their expressions give under this seed, as in the script."""
    torch.manual_seed(seed)
    names = namespace(device)
    return tuple(
        dataclasses.replace(block, data=eval(block.text, names)) if block.text else block
        for block in blocks
    )


def _nested(value: object, digits: int) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_nested(item, digits) for item in value)}]"
    if isinstance(value, complex):
        return f"complex({_nested(value.real, digits)}, {_nested(value.imag, digits)})"
    return repr(float(f"{value:.{digits}g}") if isinstance(value, float) else value)


def _keywords(data: Tensor, *, inferred: bool = False) -> str:
    usual = (torch.float32, torch.int64, *([torch.bool] if inferred else []))
    dtype = "" if data.dtype in usual and data.numel() else f", dtype={data.dtype}"
    return dtype + ("" if data.is_cpu else ", device=DEVICE")


_PAGE = """\
# Owner(s): ["module: inductor"]
{imports}
from torch._inductor.test_case import run_tests, TestCase


class ReproTests(TestCase):
    def test_{name}_matches_eager(self):
{body}


if __name__ == "__main__":
    run_tests()
"""


def as_test(repro: str, subject: str) -> str:
    """`subject` is what the test is named after, such as an op."""
    lines = repro.splitlines()
    first = next(node for node in ast.parse(repro).body if isinstance(node, ast.FunctionDef))
    imports, body = "\n".join(lines[1 : first.lineno - 1]), "\n".join(lines[first.lineno - 1 :])
    body = body.replace("torch.testing.assert_close(", "self.assertEqual(").replace(
        "\n\n\n", "\n\n"
    )
    name = "_".join(re.findall("[a-z0-9]+", subject.lower())) or "compiled"
    return _PAGE.format(imports=imports.rstrip(), name=name, body=textwrap.indent(body, " " * 8))
