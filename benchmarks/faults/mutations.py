"""One-line edits of the source of Inductor's Triton and C++ kernels.

No edit leaves its buffer or hangs. An index or a bound only ever shrinks, and a value that decides
an address, guards a load or is asserted on is left alone.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

KINDS = ("operator", "constant", "index", "mask", "store", "scale")
# One step of bfloat16 is 0.4% to 0.8%, so all but the last move a value by less than a step.
FACTORS = (0.999, 1.001, 1.002, 1.004, 1.01)

_NAME = r"\w*tmp\w+"
_NUMBER = r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?"
_COUNT = r"static_cast<int64_t>\((\d+)L?\)"
_OPERATORS = {
    **{"+": ["-", "*"], "-": ["+"], "*": ["+", "/"], "/": ["*"], "&": ["|"], "|": ["&"]},
    **{"<": ["<=", ">"], "<=": ["<", ">"], ">": [">=", "<"], ">=": [">", "<"]},
    **{"==": ["!="], "!=": ["=="]},
}
_FUNCTIONS = {
    **{"maximum": "minimum", "minimum": "maximum", "max2": "min2", "sin": "cos", "cos": "sin"},
    **{"max_propagate_nan": "min_propagate_nan", "min_propagate_nan": "max_propagate_nan"},
    **{"exp": "exp2", "log": "log2", "tanh": "erf", "erf": "tanh", "rsqrt": "sqrt", "sqrt": "exp"},
    **{"sqrt_rn": "rsqrt", "neg": "abs"},
}
# Where an address begins. It ends at the bracket that closes the one in the match.
_ADDRESS = re.compile(r"\w*ptr\d+(?: \+ |\[)(?:static_cast<int64_t>)?\((?:tl\.broadcast_to\()?")
_GUARD = re.compile(r"device_assert|TORCH_CHECK|\.store\(tmpbuf|^\s*if\b|\.template loadu|\? \w+\(")


@dataclass(frozen=True)
class Edit:
    kind: str
    row: int
    old: str
    new: str

    @property
    def factor(self) -> float | None:
        """By how much a fault of the kind `scale` multiplies."""
        added = (f for f in FACTORS if self.new.count(str(f)) > self.old.count(str(f)))
        return next(added) if self.kind == "scale" else None

    def apply(self, source: str) -> str:
        lines = source.split("\n")
        lines[self.row] = self.new
        return "\n".join(lines)


def edits(source: str, backend: str) -> list[Edit]:
    """Every edit of a kernel, in the order of its lines. `backend` is triton or cpp."""
    lines = source.split("\n")
    start = source[: max(source.rfind("@triton.jit"), 0)].count("\n")
    rules = (_Triton if backend == "triton" else _Cpp)(source)
    steering = _steering_rows(lines)
    return [
        Edit(kind, row, line, new)
        for row, line in enumerate(lines)
        if row > start and row not in steering
        for kind in KINDS
        for new in dict.fromkeys(getattr(rules, kind)(line))
        if new != line
    ]


def _steering_rows(lines: list[str]) -> set[int]:
    """The lines whose values reach an address, a load's mask or an assertion."""
    wanted: set[str] = set()
    rows = set()
    for row, line in reversed(list(enumerate(lines))):
        target, _, value = line.partition(" = ")
        if made := wanted.intersection(re.findall(_NAME, target) if value else ()):
            rows.add(row)
            wanted = (wanted - made) | set(re.findall(_NAME, value))
        if _GUARD.search(line):
            rows.add(row)
            wanted.update(re.findall(_NAME, (value or line).partition(" ? ")[0]))
        wanted.update(re.findall(_NAME, line.partition("tl.load(")[2]))
        for begin, end in _addresses(line):
            wanted.update(re.findall(_NAME, line[begin:end]))
    return rows


def _addresses(line: str) -> Iterator[tuple[int, int]]:
    for match in _ADDRESS.finditer(line):
        depth = 0
        for end in range(match.end(), len(line)):
            depth += (line[end] in "([") - (line[end] in ")]")
            if depth < 0 or (depth == 0 and line[end] == ","):
                yield match.end(), end
                break


def _each(pattern: str, line: str, *replacements: str | Callable[..., str]) -> Iterator[str]:
    """The line with one match replaced, for each match and each replacement."""
    for match in re.finditer(pattern, line):
        for new in replacements:
            text = match.expand(new) if isinstance(new, str) else new(*match.groups())
            yield line[: match.start()] + text + line[match.end() :]


def _other_numbers(text: str) -> list[str]:
    if re.fullmatch(r"-?\d+", text):
        return [str(int(text) + 1)]
    value = float(text)
    # The lowest float32 stands for a masked score, and must stay finite.
    return [repr(value * 0.5), repr(value * 0.9)] if value else ["1.0"]


class _Rules:
    """A method for each kind of fault, from a line to its edited forms."""

    constants: tuple[str, ...]
    one_less: str
    scaled: Callable[[str, float], Iterator[str]]

    def scale(self, line: str) -> Iterator[str]:
        for factor in FACTORS:
            yield from self.scaled(line, factor)

    def operator(self, line: str) -> Iterator[str]:
        for match in re.finditer(rf"{_NAME} (\S\S?) (?={_NAME})", line):
            for other in _OPERATORS.get(match[1], ()):
                yield line[: match.start(1)] + other + line[match.end(1) :]
        names = "|".join(_FUNCTIONS)
        yield from _each(rf"(?<=[.: ])({names})(?=\()", line, _FUNCTIONS.__getitem__)
        yield from _each(rf"= -({_NAME})", line, r"= \1")

    def constant(self, line: str) -> Iterator[str]:
        for pattern in self.constants:
            if match := re.search(pattern, line):
                for other in _other_numbers(match[1]):
                    yield line[: match.start(1)] + other + line[match.end(1) :]

    def index(self, line: str) -> Iterator[str]:
        for begin, end in _addresses(line):
            address = line[begin:end]
            if "-" in address or not re.search(r"\b(?:[xyzr]\d|tmp)", address):
                continue
            strides = _each(r"\b(\d+)(?=L?\*)", address, lambda n: str(int(n) - 1), "0")
            for other in (self.one_less.format(address), *strides):
                yield line[:begin] + other + line[end:]


class _Triton(_Rules):
    constants = (
        rf"{_NAME} = tl\.full\(.*?, ({_NUMBER}), (?:tl\.(?!int1\))|{_NAME}\.dtype)",
        rf"{_NAME} = ({_NUMBER})$",
    )
    one_less = "tl.maximum({} - 1, 0)"

    def __init__(self, source: str) -> None:
        self._floats = set(re.findall(r"'(\w+)': '\*(?:fp|bf)\d+'", source))
        # With a negative term, a smaller coordinate may be a smaller address than the first.
        self._may_shrink = not re.search(r"ptr\d+ \+ .*\(-\d", source)

    def index(self, line: str) -> Iterator[str]:
        yield from super().index(line)
        if self._may_shrink and re.match(r"\s*(?:[xyz]\d+|r\d_\d+) = ", line):
            yield from _each(r"% (\d+)", line, lambda n: f"% {max(int(n) - 1, 1)}")
            yield from _each(r"// (\d+)", line, lambda n: f"// {int(n) + 1}")

    def mask(self, line: str) -> Iterator[str]:
        yield from _each(r"(mask = \w+index < \w+numel)$", line, r"\1 - 1")
        yield from _each(r"where\((tmp\d+), (\w+), (\w+)\)", line, r"where(\1, \3, \2)")
        yield from _each(r"where\(([\w &]+), (\w+), .*\)$", line, r"where(\1, \2, \2)")
        if "tl.store(" in line or "other=" in line:
            yield from _each(r"\b([xyz]|r\d_)mask\b", line, r"\1mask & (\1index < \1numel - 1)")

    def store(self, line: str) -> Iterator[str]:
        yield from _each(r"^(\s*)tl\.(?:store|atomic_add)\(.*", line, r"\1pass")

    def scaled(self, line: str, factor: float) -> Iterator[str]:
        stored = re.match(r"\s*tl\.(?:store|atomic_add)\((\w+)", line)
        if stored and stored[1] in self._floats:
            yield from _each(rf"\), ({_NAME}),", line, rf"), \1 * {factor},")
        computed = rf"= (\(?{_NAME} / {_NAME}\)?|\w+\.(?:exp|log|tanh|erf|rsqrt)\({_NAME}\))$"
        yield from _each(computed, line, rf"= \1 * {factor}")


class _Cpp(_Rules):
    constants = (rf"auto {_NAME} = static_cast<(?!bool)\w+>\(({_NUMBER})\);",)
    one_less = "std::max<int64_t>({} - 1, 0)"

    def __init__(self, source: str) -> None:
        self._floats = set(re.findall(r"\bfloat\* (\w+)", source))
        aliases = re.findall(r"auto (\w+ptr\d+) = (\w+);", source)
        self._floats |= {alias for alias, name in aliases if name in self._floats}

    def mask(self, line: str) -> Iterator[str]:
        """C++ masks by a count of lanes, or by the end of a loop."""

        def fewer(before: str, count: str) -> str:
            return f"{before}static_cast<int64_t>({int(count) - 1})"

        if re.search(r"\.store\(\w*ptr|::loadu\(\w*ptr|_masked_reduce\(", line):
            yield from _each(rf"(, ){_COUNT}(?=\);$)", line, fewer)
        yield from _each(rf"(; ?x\d+<){_COUNT}(?=; x\d+\+=static_cast<int64_t>\(1L\))", line, fewer)
        yield from _each(rf"blendv\(({_NAME}), ({_NAME}),", line, r"blendv(\2, \1,")
        yield from _each(rf"\? ({_NAME}) : ({_NAME});", line, r"? \2 : \1;")

    def store(self, line: str) -> Iterator[str]:
        stores = r"\w+\.store\(\w*ptr\d|\w*ptr\d+\[.*\] \+?= |atomic_add\w*[<(]"
        yield from _each(rf"^(\s*)(?:{stores}).*;$", line, r"\1;")

    def scaled(self, line: str, factor: float) -> Iterator[str]:
        scaled = rf"(\1 * decltype(\1)({factor}f))"
        if self._floats.intersection(re.findall(r"(?:store\(|^\s*)(\w*ptr\d+)", line)):
            yield from _each(rf"({_NAME})(?=\.store\()", line, scaled)
            yield from _each(r"\] = (.*);$", line, rf"] = \1 * {factor}f;")
        if "convert<at::BFloat16" in line:
            yield from _each(rf"\(({_NAME})\)(?=;$)", line, f"({scaled})")
        if re.search(rf"= {_NAME}(?: / {_NAME}|\.(?:exp|log|tanh|erf|rsqrt)\(\));$", line):
            yield from _each(rf"= (({_NAME}).*);", line, rf"= \1 * decltype(\2)({factor}f);")
