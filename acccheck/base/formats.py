"""Versioned JSON: how dataclasses are stored, and how a stored file is read back.

Every stored file is an object with an integer `format`. A release reads its own format and all
earlier ones. Adding a field with a default needs no new format, because readers ignore the fields
that they do not know. A change that an older reader would misread does need one.

A file is written under another name and then renamed, so it is either whole or absent.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import threading
import typing
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, BinaryIO, TypeVar

from .errors import InputError


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file, which takes the place of `path` only if the block succeeds."""
    partial = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_ident()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode(errors="backslashreplace"))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns an `OSError` of the block into an `InputError` that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_bytes(path: Path) -> bytes:
    with reading(path):
        return path.read_bytes()


Decoded = TypeVar("Decoded")


@dataclasses.dataclass(frozen=True)
class FileFormat:
    """One kind of stored file, and the newest version of it that this release can read.

    Whatever is wrong with a file, the result is an `InputError` that names the file and the cause:
    it cannot be read, it is damaged, another program wrote it, or a newer acccheck did.

        with FileFormat("a report", 1).open(path) as data:
            return [from_data(Failure, entry) for entry in data["failures"]]
    """

    noun: str  # for messages, as in "x.json is not a report of acccheck"
    version: int

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[dict[str, Any]]:
        """Gives the file's JSON object. An error in decoding it is reported as damage."""
        with decoding(path):
            yield self.require(parse_json(read_bytes(path), path), path)

    def require(self, data: Any, path: Path) -> dict[str, Any]:
        """Returns `data`, which came from `path`, if it is an object of a known version."""
        if not (isinstance(data, dict) and isinstance(data.get("format"), int)):
            raise InputError(f"{path} is not {self.noun} of acccheck")
        if data["format"] > self.version:
            raise InputError(f"{path} has format {data['format']}; upgrade acccheck to read it")
        return data


def parse_json(content: bytes, path: Path) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: it is not valid JSON ({error})") from None


@contextlib.contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Turns the errors that a missing or mistyped field causes into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError) as e:
        raise InputError(f"{path} is damaged ({type(e).__name__}: {e})") from None


def to_json(data: Any, indent: int | None = None) -> str:
    """Writes dataclasses as objects, without the fields that are at their defaults.

    A field's name and its default are therefore both part of the stored format.
    """

    def fields(value: Any) -> dict[str, Any]:
        return {
            field.name: getattr(value, field.name)
            for field in dataclasses.fields(value)
            if field.name == "format" or getattr(value, field.name) != field.default
        }

    return json.dumps(data, default=fields, indent=indent, separators=(",", ":"))


def from_data(kind: type[Decoded], data: Any, name: str = "the content") -> Decoded:
    """Builds a `kind` from parsed JSON, following the type hints of nested dataclasses.

    A value of the wrong type raises TypeError here, with the name of its field, instead of causing
    an obscure error wherever it is used. Unknown fields are ignored.
    """
    return typing.cast(Decoded, _decoder(typing.cast(Any, kind), name)(data))


@cache
def _decoder(hint: Any, name: str) -> Callable[[Any], Any]:
    """Hints are inspected once for each field, since a plan can hold many thousands of ops."""
    types, build = _json_types(hint), _builder(hint, name)

    def decode(data: Any) -> Any:
        if not isinstance(data, types):
            raise TypeError(f"{name} is a {type(data).__name__}")
        return build(data)

    return decode


def _builder(hint: Any, name: str) -> Callable[[Any], Any]:
    """Makes a value of this type from JSON data of the right class."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is UnionType:
        options = [(_json_types(part), _decoder(part, name)) for part in parts]
        return lambda data: next(own for types, own in options if isinstance(data, types))(data)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        fields = {key: _decoder(part, key) for key, part in typing.get_type_hints(hint).items()}
        return lambda data: hint(**{k: fields[k](v) for k, v in data.items() if k in fields})
    items = [_decoder(part, f"an item of {name}") for part in parts if part is not ...]
    if origin is dict:
        return lambda data: {key: items[1](item) for key, item in data.items()}
    if origin is list or ... in parts:
        return lambda data: origin(map(items[0], data))
    if origin is tuple:
        return lambda data: tuple(own(item) for own, item in zip(items, data, strict=True))
    return lambda data: data


def _json_types(hint: Any) -> tuple[type, ...]:
    """The classes that `json.loads` gives for a value of this type."""
    kind = typing.get_origin(hint) or hint
    if kind is UnionType:
        return tuple(each for part in typing.get_args(hint) for each in _json_types(part))
    if dataclasses.is_dataclass(kind):
        return (dict,)
    return {tuple: (list,), float: (float, int), Any: (object,)}.get(kind, (kind,))
