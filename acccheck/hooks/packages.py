"""Where AOTInductor makes, loads and calls a package."""

from __future__ import annotations

import os
import tempfile
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from ..base.copies import has_memory
from ..base.errors import ignoring
from ..base.guard import guard, swallowed
from ..base.patching import Patch
from ..base.skips import SkipReason
from ..inductor.sandbox import is_unhooked, unhooked
from ..session import activation
from ..session.state import Session

_NOT_SEEN = SkipReason(
    None,
    "this run did not compile it. acccheck.check(package, *args, program=exported) checks a "
    "package that is there already",
)
_OTHER_STRIDES = (
    "HAS OTHER STRIDES: input {} is laid out differently from the example that the package was "
    "compiled for, and the package reads it as if it were not"
)


class _Examples(NamedTuple):
    """How a package that this run has checked expects to be called."""

    call_spec: Any
    orders: list[tuple[int, ...] | None]  # of each input's dimensions in memory, if it is dense


def _order(value: Any) -> tuple[int, ...] | None:
    order = value.dim_order() if has_memory(value) else None
    return order if _is_laid_out(value, order) else None


def _is_laid_out(value: Any, order: tuple[int, ...] | None) -> bool:
    return order is None or value.dim() != len(order) or value.permute(order).is_contiguous()


def _compile_and_package(original: Any, function: Any, program: Any, **kwargs: Any) -> Any:
    session = None if is_unhooked() else activation.refresh_or_log()
    if session is None or session.settings.mode == "off":
        return original(function, program, **kwargs)
    options = dict(kwargs.get("inductor_configs") or {})
    with unhooked():
        package = original(function, program, **kwargs)
    try:
        _check(session, package, program, options)
    except Exception as error:
        session.skip_kernels("package", swallowed("preparing to check a package", error))
    session.raise_pending()
    return package


def _check(session: Session, package: Any, program: Any, options: dict[str, Any]) -> None:
    from ..graph_check.package import PackageCheck, flat_inputs

    inputs = flat_inputs(program, *program.example_inputs)
    examples = _Examples(program.call_spec, list(map(_order, inputs)))
    _checked_packages(session)[_identity(package)] = examples
    with tempfile.TemporaryDirectory(prefix="acccheck_") as folder:
        path = Path(package) if _is_path(package) else Path(folder, "package.pt2")
        if not _is_path(package):
            position = package.tell()
            package.seek(0)
            path.write_bytes(package.read())
            package.seek(position)
        PackageCheck(session, path, program, inputs, options).run()


def _checked_packages(session: Session) -> dict[object, _Examples]:
    return session.state_for(_checked_packages, dict)


def _is_path(package: Any) -> bool:
    return isinstance(package, (str, os.PathLike))


def _identity(package: Any) -> object:
    return os.path.realpath(package) if _is_path(package) else id(package)


def _load_package(original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    session = None if is_unhooked() else activation.for_call()
    loaded = original(path, *args, **kwargs)
    if session:
        name = os.path.basename(path) if _is_path(path) else "package"
        if examples := _checked_packages(session).get(_identity(path)):
            _loaded_packages(session)[loaded] = name, examples
        else:
            session.skip_kernels(name, _NOT_SEEN)
    return loaded


def _loaded_packages(session: Session) -> weakref.WeakKeyDictionary[Any, tuple[str, _Examples]]:
    return session.state_for(_loaded_packages, weakref.WeakKeyDictionary)


def _call_package(original: Any, package: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A package reads each input as if it had the example's layout, and does not check that."""
    if (session := activation.current()) and (known := _loaded_packages(session).get(package)):
        from ..graph_check.package import flat_inputs

        name, examples = known
        with guard("looking at a package's inputs"), ignoring(ValueError):
            for at, value in enumerate(flat_inputs(examples, args, kwargs)):
                if not _is_laid_out(value, examples.orders[at]):
                    session.note(name, _OTHER_STRIDES.format(at))
    return original(package, *args, **kwargs)


PATCHES = (
    Patch.around("torch._inductor.debug:aot_inductor_minifier_wrapper", _compile_and_package),
    Patch.around("torch._inductor.package:load_package", _load_package),
    Patch.around("torch.export.pt2_archive._package:AOTICompiledModel.__call__", _call_package),
)
