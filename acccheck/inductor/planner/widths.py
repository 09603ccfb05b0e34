"""Reads from a kernel's source where it rounds to 16 bits.

Most kernels widen what they load, compute in float32, and round only as they store. They can then
round an intermediate value in one way alone: by storing it and loading it again. The verdict need
not allow for eager's other roundings, which could hide an error of several tenths of a percent.

Any doubt about the source gives None, and with it the usual, wider allowance.

A C++ kernel may load a 16-bit value, move it about unchanged, widen it and store it. It may also
narrow a number in order to store it. If it widens that again, it is as if it had reloaded it.
Every statement that names a 16-bit type, pointer or variable has to have one of the forms listed
here. Anything else, such as an atomic add, a matmul template, a round trip that is not stored, or a
spelling from a later torch, raises `MayRound`.
"""

from __future__ import annotations

import enum
import re
from collections import ChainMap
from collections.abc import Collection
from typing import NamedTuple

from ...plan.definitions import Definition


class MayRound(Exception):
    """The statement that may round to 16 bits other than at a store."""


class Widths(NamedTuple):
    """What the source says of a kernel that rounds to 16 bits only as it stores."""

    parameters: tuple[str, ...]
    # Its accesses to 16-bit memory, in the order of the source: the pointer, and "load" or "store".
    accesses: list[tuple[str, str]]
    # The magnitudes of its floats, which tell whether the compiler rounded a constant.
    literals: tuple[float, ...]

    @property
    def has_local_buffer(self) -> bool:
        """Whether it keeps 16-bit values in memory of its own, as fused C++ loops do."""
        return any(pointer not in self.parameters for pointer, _ in self.accesses)

    def reloads(self, pointers: Collection[str]) -> bool:
        """Whether it loads through one of these pointers after it has stored through one."""
        kinds = [kind for pointer, kind in self.accesses if pointer in pointers]
        return "store" in kinds and "load" in kinds[kinds.index("store") :]


def read_widths(definition: Definition) -> Widths | None:
    """None if the kernel may round to 16 bits anywhere but at a store."""
    try:
        return _read_triton(definition) if definition.backend == "triton" else _read_cpp(definition)
    except MayRound:
        return None


def literals_of(definition: Definition) -> tuple[float, ...]:
    floats = re.findall(r"(?<![\w.])(?:\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+)", definition.body)
    return tuple(sorted(set(map(float, floats))))


# Casts, matmuls, and accesses that do not name their pointer.
_MAY_ROUND = re.compile(r"float16|tl\.dot|block_ptr|descriptor|inline_asm")


def _read_triton(definition: Definition) -> Widths:
    body, accesses = definition.body, []
    header = re.search(r"^def \w+\((.*)\):$", body, re.MULTILINE)
    if definition.members or not header or _MAY_ROUND.search(body):
        raise MayRound("the source is no single kernel without casts")
    halves = set(re.findall(r"'(\w+)': '\*?(?:bf16|fp16)'", definition.source))
    for line in body.splitlines():
        for kind, pointer in re.findall(r"tl\.(load|store|atomic_\w+)\((\w+)", line):
            if pointer in halves:
                accesses.append((pointer, kind))
                if kind != "store" and not (kind == "load" and line.endswith(".to(tl.float32)")):
                    raise MayRound(line)
    if halves != dict(accesses).keys() or re.search(r"': '(bf16|fp16)'", definition.source):
        raise MayRound("a 16-bit argument is a number, or is accessed under another name")
    parameters = tuple(text.partition(":")[0].strip() for text in header[1].split(","))
    return Widths(parameters, accesses, literals_of(definition))


class _Holds(enum.IntEnum):
    """What a variable holds. A choice between two values holds the greater."""

    OTHER = 0  # no 16-bit value
    LOADED = 1  # 16 bits as they were in memory
    ROUNDED = 2  # a wider value that the kernel has narrowed


def _balanced(opening: str, closing: str, depth: int = 16) -> str:
    """A pattern for any text in which these brackets are paired."""
    pattern = plain = rf"[^\{opening}\{closing}]*"
    for _ in range(depth):
        pattern = rf"{plain}(?:\{opening}{pattern}\{closing}{plain})*"
    return pattern


_TEXT, _SUBSCRIPT = _balanced("(", ")"), rf"\[{_balanced('[', ']')}\]"
_HALF = r"(?:(?:at|c10)::(?:BFloat16|Half)|bfloat16|half)"
_ANY_HALF = re.compile(r"float16|half|bf16|fp16", re.IGNORECASE)
_NAME = re.compile(r"\w+")
_VECTOR = r"at::vec::VectorizedN?<[\w:, ]+>"
_CONVERT = r"(?:at::vec::convert|c10::convert|static_cast)"
# A pointer or an array, and what follows it among a call's arguments.
_ADDRESS = rf"(?P<memory>\w+)(?:\.data\(\))?(?:(?: \+ |, ){_TEXT})?"
_MASK = r"(?:\w+|at::vec::VecMask<[\w, ]+>::from\(\w+\))(?:\.template cast<[\w, ]+>\(\))?"

_SIGNATURE = re.compile(r'extern "C"[^(){};]*\((?P<parameters>[^()]*)\)')
_PARAMETER = re.compile(rf"(?:const )?{_HALF} ?\* ?(?:__restrict__ )?\w+")

# Statements.
_DEFINITION = re.compile(r"auto (?P<name>\w+) = (?P<value>.*)")
_LAMBDA = re.compile(r"auto (?P<name>\w+) = \[&\](?:\(\))?")
_ARRAY = re.compile(
    rf"(?:__at_align__ |alignas\({_TEXT}\) )?"
    rf"(?:std::array<{_HALF}, \d+> (\w+)|{_HALF} (\w+)\[[\d*L]+\])"
)
_ALLOCATION = re.compile(rf"std::unique_ptr<{_HALF} ?\[\]> buf_\w+ = std::make_unique<.*")
_LOCAL_BUFFER = re.compile(rf"{_HALF}\* (?P<name>\w+) = buf_\w+\.get\(\)")
_VECTOR_STORE = re.compile(rf"(?P<value>\w+)\.store\({_ADDRESS}\)")
_SCALAR_STORE = re.compile(rf"(?P<memory>\w+){_SUBSCRIPT} = (?P<value>.*)")
# The last of its template's arguments says whether it adds to the target.
_TRANSPOSE = re.compile(r"(?:at::vec::)?transpose_mxn<(?![^;]*true).*?>\((?P<arguments>.*)\)")

# Expressions.
_VECTOR_LOAD = re.compile(rf"(?:{_VECTOR}::loadu|{_MASK}\.template loadu<[\w:, ]+>)\({_ADDRESS}\)")
_SCALAR_LOAD = re.compile(rf"(?P<memory>\w+){_SUBSCRIPT}")
_CONVERSION = re.compile(rf"{_CONVERT}<(?P<type>[\w:]+)(?:,[\w:, ]+)?>\((?P<value>{_TEXT})\)")
_MOVES = re.compile(
    r"\w+|\(\w+\)|\w+\(\)|\w+\.(?:neg|abs)\(\)|std::abs\(\w+\)|decltype\(\w+\)\(-\w+\)"
    rf"|\w+ \? \w+ : \w+|decltype\(\w+\)::blendv\(\w+, \w+, {_MASK}\)"
)
_BROADCAST = re.compile(rf"at::vec::VectorizedN?<{_HALF}(?:, ?\d+)?>\((?P<value>{_TEXT})\)")
# A masked load with its fill value, which takes the type of the load.
_FILLED = re.compile(rf"\w+ \? \w+\(\) : static_cast<decltype\(\w+\(\)\)>\({_TEXT}\)")


def _read_cpp(definition: Definition) -> Widths:
    source = re.sub(r"^\s*#.*|//.*", "", definition.source, flags=re.MULTILINE)
    signature = _SIGNATURE.search(source)
    if signature is None or source[: signature.start()].strip():
        raise MayRound("the source is more than one plain function")
    reader, names = _Reader(), []
    for text in (" ".join(text.split()) for text in signature["parameters"].split(",")):
        names.append(name := re.split(r"\W", text)[-1])
        if _PARAMETER.fullmatch(text):
            reader.pointers[name] = name
        elif _ANY_HALF.search(text):
            raise MayRound(text)
    for text, end in re.findall(r"([^;{}]*)([;{}])", source[signature.end() :]):
        reader.read(" ".join(text.split()), end)
    reader.require_stored()
    return Widths(tuple(names), reader.accesses, literals_of(definition))


class _Reader:
    """Reads a function's statements in order, and notes what each variable in scope holds."""

    def __init__(self) -> None:
        self.pointers: dict[str, str] = {}  # from a 16-bit pointer, or its alias, to the pointer
        self.accesses: list[tuple[str, str]] = []
        self._variables: ChainMap[str, _Holds] = ChainMap()
        # For each open brace, the variable that gets what is returned inside it, if any.
        self._results: list[str | None] = [None]
        # Narrowed variables that were widened again, and are yet to be stored.
        self._round_trips: set[str] = set()

    def require_stored(self, *names: str) -> None:
        """Raises if one of these variables, or any, was widened again and never stored."""
        if unstored := self._round_trips.intersection(names or self._round_trips):
            raise MayRound(f"{min(unstored)} is rounded and widened again")

    def read(self, text: str, end: str) -> None:
        """`text` is what stands before a semicolon or a brace, and `end` is that character."""
        if end == "{" and (match := _LAMBDA.fullmatch(text)):
            self._variables[match["name"]] = _Holds.OTHER
            self._open(match["name"])
        elif end == ";":
            self._statement(text)
        elif self._concerns_us(text):
            raise MayRound(text)
        elif end == "{":
            # Nothing is known of where the result of a lambda without a name goes.
            self._open(None if re.search(r"\[&?\]", text) else self._results[-1])
        elif len(self._results) > 1:
            self._variables = self._variables.parents
            self._results.pop()

    def _open(self, result: str | None) -> None:
        self._variables = self._variables.new_child()
        self._results.append(result)

    def _concerns_us(self, text: str) -> bool:
        return bool(_ANY_HALF.search(text) or self._named(text))

    def _statement(self, text: str) -> None:
        if match := _DEFINITION.fullmatch(text):
            self.require_stored(match["name"])
            if match["value"] in self.pointers:
                self.pointers[match["name"]] = self.pointers[match["value"]]
            else:
                self._variables[match["name"]] = self._expression(match["value"])
        elif match := _ARRAY.fullmatch(text):
            self._variables[match[1] or match[2]] = _Holds.LOADED
        elif match := re.fullmatch(r"__at_align__ std::array<(?!.*(?:16|alf)).*> (\w+)", text):
            self._variables[match[1]] = _Holds.OTHER  # it may hide a 16-bit array of that name
        elif not self._concerns_us(text) or _ALLOCATION.fullmatch(text):
            pass
        elif match := _LOCAL_BUFFER.fullmatch(text):
            self.pointers[match["name"]] = match["name"]
        elif text.startswith("return ") and (result := self._results[-1]):
            self._raise_to(result, self._expression(text.removeprefix("return ")))
        elif match := _VECTOR_STORE.fullmatch(text) or _SCALAR_STORE.fullmatch(text):
            self._store(match["memory"], self._expression(match["value"]))
            if match["value"] in self._round_trips and match["memory"] in self.pointers:
                self._round_trips.remove(match["value"])
                self._load(match["memory"])
        elif (match := _TRANSPOSE.fullmatch(text)) and len(pair := self._named(match[1])) == 2:
            self._store(pair[1], self._load(pair[0]))
        else:
            raise MayRound(text)

    def _expression(self, text: str) -> _Holds:
        if not self._concerns_us(text):
            return _Holds.OTHER
        named = self._named(text)
        if match := _VECTOR_LOAD.fullmatch(text) or _SCALAR_LOAD.fullmatch(text):
            if named == [match["memory"]]:
                return self._load(match["memory"])
        elif match := _CONVERSION.fullmatch(text):
            value = self._expression(match["value"])
            if re.fullmatch(_HALF, match["type"]):
                return _Holds.ROUNDED
            if not _ANY_HALF.search(match["type"]):
                if value is _Holds.ROUNDED:
                    self._round_trips.add(match["value"])
                return _Holds.OTHER
        elif match := _BROADCAST.fullmatch(text):
            return self._expression(match["value"]) or _Holds.ROUNDED
        elif named and self.pointers.keys().isdisjoint(named):
            if _MOVES.fullmatch(text):
                return max(self._variables[name] for name in named)
            if _FILLED.fullmatch(text):
                return _Holds.ROUNDED
        raise MayRound(text)

    def _named(self, text: str) -> list[str]:
        """The 16-bit pointers and variables in a text."""
        return [n for n in _NAME.findall(text) if n in self.pointers or self._variables.get(n)]

    def _load(self, memory: str) -> _Holds:
        if memory not in self.pointers:
            return self._variables[memory]
        self.accesses.append((self.pointers[memory], "load"))
        return _Holds.LOADED

    def _store(self, memory: str, value: _Holds) -> None:
        if memory in self.pointers:
            self.accesses.append((self.pointers[memory], "store"))
        elif self._variables.get(memory):
            self._raise_to(memory, value or _Holds.ROUNDED)
        elif value is _Holds.ROUNDED:
            raise MayRound(f"a rounded value is widened as it is stored in {memory}")

    def _raise_to(self, name: str, value: _Holds) -> None:
        scope = next(scope for scope in self._variables.maps if name in scope)
        scope[name] = max(scope[name], value)
