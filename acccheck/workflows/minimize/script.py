"""Prints a candidate as Python: the text that a try compiles, and the final `repro.py`.

Inputs are printed as seeded random numbers where those fail too, so that no weights or data leak.
"""

from __future__ import annotations

import ast
import enum
import itertools
import string
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...base import devices
from ...base.log import counted
from ...dumps.graph_dump import NO_BACKWARD, ONES, Subject
from ...plan.slicing import names_in, needs_inductor, reads_storage, statement
from ...trace.printer import definition
from .evaluation import GLOBALS, EagerFacts, InputBlock, blocks_of, defined, evaluate

REPRO, INPUTS = "repro.py", "repro_inputs.pth"
# Blank lines give way to keep a script within this many lines, and values are inlined up to this
# many columns.
_MAX_LINES, _WIDTH = 30, 100

_HEADER = "# torch.compile disagrees with eager: exits 1 on the bug, and 0 once it is fixed."
_STRAY_HEADER = (
    "# A compiled kernel strays or races: fails on the bug, and exits 0 once it is fixed."
)
_RAMP = "({0}.flatten() * torch.linspace(1, 2, {0}.numel(), device={0}.device)).sum()"
_LOAD = "torch.load(os.path.join(os.path.dirname(__file__), {!r}))[{}]"
_SAME_MEMORY = "{}.untyped_storage().data_ptr() == {}.untyped_storage().data_ptr()"


class Aspect(enum.Enum):
    """The kind of thing that is wrong. Shrinking keeps to one, lest it drift to another bug.

    Each value says what `torch.compile` then does, with {} for "result" or "gradient".
    """

    VALUES = "gives a wrong {}"
    ALIASING = "gives a {} that aliases differently from eager's"
    ZERO_SIGN = "gives a {} whose zeros have the wrong sign"
    FINITE = "gives a {} with NaN or inf where eager is finite"
    HISTORY = "gives a {} whose `requires_grad` is not eager's"
    RAISES = "returns a {} where eager raises"
    STRAY = "makes a kernel stray outside its tensors, or race"

    @property
    def is_of_values(self) -> bool:
        return self in (Aspect.VALUES, Aspect.ZERO_SIGN, Aspect.FINITE)


# What a script compares, where that is not the observed value itself.
_COMPARED = {Aspect.ZERO_SIGN: "{0}.where({0} == 0, 0).signbit()", Aspect.FINITE: "{0}.isfinite()"}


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
    is_gradient: bool = False


@dataclass(frozen=True)
class WrongOutput:
    """How an observation differs by more than rounding, and a tolerance at which that shows."""

    summary: str = ""
    rtol: float = 0.0  # zero for what must be exact
    atol: float = 0.0
    shape: tuple[int, ...] = ()
    position: tuple[int, ...] = ()  # of the worst element
    message: str = ""  # of assert_close
    # False if some elements that only round, as at a threshold, are beyond the tolerance too.
    clean: bool = True


@dataclass
class Candidate:
    """A subject that eager can run, with its inputs in the form that a script makes them.

    It is printed for a trial and, once it has failed, for people. Both texts have the same `fn`,
    the function to compile, and nearly the same `run`, which makes the inputs and calls it. So what
    failed in a trial is what `repro.py` runs.
    """

    subject: Subject
    facts: EagerFacts
    blocks: Sequence[InputBlock]
    seed: int

    def __post_init__(self) -> None:
        spec = self.spec = self.subject.spec
        taken = names_in(*(op.name for op in spec.ops), *spec.imports)
        taken.update(map(_name_of, spec.subgraphs))
        free = (name for name in _short_names() if name not in taken)
        self._sizes = self._find_sizes() if spec.dynamic else {}
        self._names = {name: next(free) for name in self.subject.values if name not in self._sizes}
        # Autograd lets nothing write to a leaf, so the function is given a copy of it.
        copied = self.facts.written.intersection(spec.requires_grad)
        self._given = {old: f"{n}_copy" if old in copied else n for old, n in self._names.items()}

    @staticmethod
    def of(subject: Subject) -> Candidate:
        """Runs the subject eagerly, and raises `InvalidCandidate` if that fails."""
        whole = reads_storage(subject.spec.ops)
        return Candidate(subject, evaluate(subject), blocks_of(subject.values, whole=whole), 0)

    def failing(self, seen: Observation, wrong: WrongOutput) -> FailingCandidate:
        """Its script gets the kind of kernels that the failing run had."""
        setup = TritonSetup.CORRECTED if self.spec.interpreted else TritonSetup.NATIVE
        return FailingCandidate(
            self.subject, self.facts, self.blocks, self.seed, seen, wrong, setup
        )

    def filled(self, blocks: Sequence[InputBlock], seed: int) -> Candidate:
        """With the data that the blocks' expressions give under this seed, as in the script."""
        names = defined("", self.spec.device)
        torch.manual_seed(seed)
        made = [replace(b, data=eval(b.text, names)) if b.text else b for b in blocks]
        return Candidate(self.subject, self.facts, made, seed)

    def size(self) -> str:
        numbers = sum(block.data.numel() for block in self.blocks)
        return f"{counted(len(self.spec.ops), 'op')} on {counted(numbers, 'number')}"

    def observations(self, aspects: Collection[Aspect]) -> list[Observation]:
        """All that a caller could see go wrong in these aspects: outputs, inputs and gradients."""
        spec, single = self.spec, len(self.spec.outputs) == 1
        outputs = {"out" if single else f"out[{i}]": op for i, op in enumerate(spec.outputs)}
        inputs = {new: "" for old, new in self._given.items() if old in self.facts.tensors}
        gradients = [f"{self._names[name]}.grad" for name in spec.requires_grad if spec.backward]
        found = []
        for aspect in aspects:
            if aspect is Aspect.ALIASING:
                found += [
                    Observation(aspect, test.format(*pair), outputs[pair[0]])
                    for pair in itertools.combinations([*outputs, *inputs], 2)
                    for test in (_SAME_MEMORY, "{} is {}")
                    if pair[0] in outputs
                ]
            elif aspect is Aspect.HISTORY:
                found += [Observation(aspect, f"{k}.requires_grad", v) for k, v in outputs.items()]
            else:
                found += [Observation(aspect, text, op) for text, op in (outputs | inputs).items()]
                found += [Observation(aspect, text, is_gradient=True) for text in gradients]
        return found

    def for_trial(self) -> str:
        """Text that defines `fn`, `compiled` and `run(f, *blocks)`, which returns its locals."""
        texts = [f"blocks[{index}].clone()" for index in range(len(self.blocks))]
        run = definition("run", ["f", "*blocks"], [*self._run_body(texts), "return locals()"])
        # Other shapes make another text, so that they are no recompilation with dynamic shapes.
        forms = [(block.data.shape, block.data.dtype) for block in self.blocks]
        compiled = f"compiled = {self._compile(TritonSetup.NATIVE)}  # {forms}"
        return "\n".join([*self._preamble(), *self._functions(), run, compiled])

    def _find_sizes(self) -> dict[str, tuple[str, int]]:
        """Under dynamic shapes, a number that is some tensor's size is read off that tensor."""
        values = self.subject.values
        tensors = {k: v for k, v in values.items() if isinstance(v, Tensor)}
        places = {n: (k, d) for k, v in reversed(tensors.items()) for d, n in enumerate(v.shape)}
        return {k: places[v] for k, v in values.items() if type(v) is int and v in places}

    def _preamble(self) -> Iterator[str]:
        spec = self.spec
        yield from spec.imports
        yield from (source for source in spec.subgraphs if _is_import(source))
        yield from devices.statements(spec.precision)
        is_cpp = spec.device == "cpu" and not spec.interpreted
        if is_cpp and spec.threads != torch.get_num_threads():
            yield f"torch.set_num_threads({spec.threads})"

    def _functions(self) -> list[str]:
        spec = self.spec
        sizes = [f"{name} = {tensor}.size({dim})" for name, (tensor, dim) in self._sizes.items()]
        ending = f"return {', '.join(spec.outputs)}" if spec.outputs else ""
        statements = [*ast.parse("\n".join(sizes)).body, *map(statement, spec.ops)]
        statements += ast.parse(ending).body
        for node in (node for line in statements for node in _variables(line)):
            node.id = self._names.get(node.id, node.id)
        main = definition("fn", self._names.values(), _inlined(statements, self.facts.effects))
        return [*itertools.filterfalse(_is_import, spec.subgraphs), main]

    def _run_body(self, texts: Sequence[str]) -> Iterator[str]:
        spec, names = self.spec, self._names
        for index, (block, text) in enumerate(zip(self.blocks, texts, strict=True)):
            if len(block.views) > 1:
                yield f"pool{index} = {text}"
                text = f"pool{index}"
            for name, view in block.views.items():
                grad = ".requires_grad_()" if name in spec.requires_grad else ""
                yield f"{names[name]} = {view.format(text)}{grad}"
                if self._given[name] != names[name]:
                    yield f"{self._given[name]} = {names[name]}.clone()"
        if spec.warm:
            yield f"{self._call('{}.clone()')}  # compiles for inputs that do not overlap"
        yield f"out = {self._call('{}')}"
        if spec.backward != NO_BACKWARD:
            loss = "{0}.sum()" if spec.backward == ONES else _RAMP
            total = f"sum({loss.format('o')} for o in out if o.requires_grad)"
            yield f"{loss.format('out') if len(spec.outputs) == 1 else total}.backward()"

    def _call(self, form: str) -> str:
        arguments = (
            form.format(new) if old in self.facts.tensors else repr(self.subject.values[old])
            for old, new in self._given.items()
        )
        spec = self.spec
        function = f"torch.autocast({spec.device!r}, {spec.autocast})(f)" if spec.autocast else "f"
        function = f"torch.no_grad()({function})" if spec.no_grad else function
        return f"{function}({', '.join(arguments)})"

    def _compile(self, setup: TritonSetup) -> str:
        spec, options = self.spec, dict(self.spec.options)
        if setup is TritonSetup.STOCK:
            options["cpu_backend"] = "triton"
        if spec.imports:  # the cache's key does not cover a user's lowerings
            options["fx_graph_cache"] = False
        items = [*((key, repr(value)) for key, value in options.items()), *spec.passes]
        listed = ", ".join(f"{key!r}: {text}" for key, text in items)
        # After a graph break the ops would run in eager, and seem to be compiled correctly.
        arguments = ["fn", "fullgraph=True", *(["dynamic=True"] if spec.dynamic else [])]
        return f"torch.compile({', '.join(arguments)}{listed and f', options={{{listed}}}'})"


@dataclass
class FailingCandidate(Candidate):
    """A candidate that shows the bug, with the observation that is wrong and how."""

    seen: Observation
    wrong: WrongOutput
    setup: TritonSetup

    def repro(self, setting: str = "") -> str:
        """The text of `repro.py`, which asserts that `seen` is the same as in eager.

        `setting` is a statement that is to be tried as a workaround.
        """
        saved, aspect, wrong = itertools.count(), self.seen.aspect, self.wrong
        texts = [block.text or _LOAD.format(INPUTS, next(saved)) for block in self.blocks]
        body = [f"torch.manual_seed({self.seed})"] if any(b.seeded for b in self.blocks) else []
        body += self._run_body(texts)
        result = _COMPARED.get(aspect, "{0}").format(self.seen.expression)
        if result == "out" and body[-1].startswith("out = "):
            result = body.pop().removeprefix("out = ")
        if aspect is Aspect.RAISES:
            body += ["try:", f"    {result}", "except Exception:", "    return True"]
            result = "False"
        limits = f", rtol={wrong.rtol:g}, atol={wrong.atol:g}, equal_nan=True" if wrong.rtol else ""
        header, test = _HEADER, f"torch.testing.assert_close(run(compiled), run(fn){limits})"
        if aspect is Aspect.STRAY:
            watching = 'with acccheck.checking(stages=False, on_fail="raise"):'
            header, test = _STRAY_HEADER, f"run(fn)\n{watching}\n    run(compiled)"
        run = definition("run", ["f"], [*body, f"return {result}"])
        sections = [*self._functions(), run, f"compiled = {self._compile(self.setup)}\n{test}"]
        preamble = list(self._preamble())
        head = [header, *self._imports("\n".join([*preamble, *sections])), *preamble]
        if setting:
            head += ["import torch._functorch.config, torch._inductor.config", setting]
        texts = [gap.join(["\n".join(head), *sections]) + "\n" for gap in ("\n\n\n", "\n\n", "\n")]
        return next((text for text in texts if text.count("\n") <= _MAX_LINES), texts[0])

    def _imports(self, text: str) -> list[str]:
        """The lines of the setup, and those that define the other globals that `text` names."""
        used = {node.id for node in _variables(ast.parse(text))}
        if self.setup is TritonSetup.STOCK:  # which imports parts of torch
            used.discard("torch")
        known = {"os": "import os", **GLOBALS, "acccheck": "import acccheck"}
        lines = [*self.setup.value, *(line for name, line in known.items() if name in used)]
        if needs_inductor(text):
            lines.append("import torch._inductor.inductor_prims")
        if "DEVICE" in used:
            lines.append(f"DEVICE = {self.spec.device!r}")
        return list(dict.fromkeys(lines))


def needed_definitions(definitions: Sequence[str], calls: Iterable[str]) -> tuple[str, ...]:
    """Those of the top-level statements that these calls need, directly or through another."""
    names, kept = names_in(*calls), []
    for source in reversed(definitions):
        if _name_of(source) in names:
            names |= names_in(source)
            kept.append(source)
    return tuple(reversed(kept))


def _name_of(source: str) -> str:
    """The name that a top-level statement binds."""
    match node := ast.parse(source).body[0]:
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]):
            return alias.asname or alias.name
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
    return _assigned(node)


def _is_import(source: str) -> bool:
    return isinstance(ast.parse(source).body[0], (ast.Import, ast.ImportFrom))


def _short_names() -> Iterator[str]:
    """Names for inputs. `run` uses `f` and `o` itself, and `l` looks like 1."""
    yield from (letter for letter in string.ascii_lowercase if letter not in "fol")
    yield from (f"x{number}" for number in itertools.count())


def _inlined(statements: Sequence[ast.stmt], effects: Collection[str]) -> list[str]:
    """Inlines each value that is read only once, as far as the line has room.

    `effects` names the assignments that have a side effect. No value moves past one of those.
    """
    reads = Counter(node.id for line in statements for node in _variables(line, ast.Load))
    done: list[ast.stmt] = []
    movable: dict[str, ast.Assign] = {}
    for line in statements:
        name = _assigned(line)
        is_effect = not name or name in effects
        if isinstance(line, ast.Assign) and name and not reads[name]:
            line = ast.Expr(line.value)
        for node in _variables(line, ast.Load):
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
    match node:
        case ast.Return(value=ast.Tuple(elts=[_, _, *_] as items)):  # needs no parentheses
            return f"return {', '.join(map(ast.unparse, items))}"
    return ast.unparse(node)


def _assigned(line: ast.stmt) -> str:
    match line:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return ""


def _variables(tree: ast.AST, context: type = ast.expr_context) -> list[ast.Name]:
    return [n for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, context)]


class _Replace(ast.NodeTransformer):
    def __init__(self, old: ast.Name, new: ast.expr) -> None:
        self._old, self._new = old, new

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._new if node is self._old else node


# Literals beyond this many numbers are unreadable, and too much of the user's data.
_MAX_LITERAL = 64
# The digits that tell any two floats of so many bytes apart; 17 do for the rest.
_DIGITS = {1: 5, 2: 5, 4: 9}


def seeded_texts(data: Tensor) -> Iterator[str]:
    """Expressions for random data of this shape and dtype, the most ordinary first."""
    shape, tail = list(data.shape), _keywords(data)
    if data.dtype == torch.bool:
        yield f"torch.randint(2, {shape}{tail})"
    elif data.is_complex() or not data.numel():
        yield f"torch.{'randn' if data.numel() else 'zeros'}({shape}{tail})"
    elif data.is_floating_point() and data.element_size() == 1:  # float8 has no generators
        yield f"torch.randn({shape}{_keywords(data.float())}).to({data.dtype})"
    elif data.is_floating_point():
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
    elif 0 < data.numel() <= _MAX_LITERAL:
        digits = (2, _DIGITS.get(data.element_size(), 17))
        yield from dict.fromkeys(f"torch.tensor({_nested(data.tolist(), n)}{tail})" for n in digits)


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
