"""Where AOTInductor makes and loads a package."""

from __future__ import annotations

import functools
import os
import tempfile
from pathlib import Path
from typing import Any

from ..base.guard import swallowed
from ..base.patching import Patch
from ..base.skips import SkipReason
from ..inductor.recompile.sandbox import is_unhooked, unhooked
from ..session import activation
from ..session.state import Session

_NOT_SEEN = SkipReason(
    None,
    "this run did not compile it. acccheck.check(package, *args, program=exported) checks a "
    "package that is there already",
)


def _compile_and_package(original: Any) -> Any:
    @functools.wraps(original)
    def wrapper(function: Any, program: Any, **kwargs: Any) -> Any:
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

    return wrapper


def _check(session: Session, package: Any, program: Any, options: dict[str, Any]) -> None:
    from ..shipped.package import PackageCheck, flat_inputs

    inputs = flat_inputs(program, *program.example_inputs)
    checked_packages(session).add(_identity(package))
    with tempfile.TemporaryDirectory(prefix="acccheck_") as folder:
        path = Path(folder, "package.pt2")
        if isinstance(package, (str, os.PathLike)):
            path = Path(package)
        else:
            position = package.tell()
            package.seek(0)
            path.write_bytes(package.read())
            package.seek(position)
        PackageCheck(session, path, program, inputs, options).run()


def checked_packages(session: Session) -> set[object]:
    return session.state_for(checked_packages, set)


def _identity(package: Any) -> object:
    return os.path.realpath(package) if isinstance(package, (str, os.PathLike)) else id(package)


def _load_package(original: Any) -> Any:
    @functools.wraps(original)
    def load_package(path: Any, *args: Any, **kwargs: Any) -> Any:
        session = None if is_unhooked() else activation.for_call()
        if session and _identity(path) not in checked_packages(session):
            name = os.path.basename(path) if isinstance(path, (str, os.PathLike)) else "package"
            session.skip_kernels(name, _NOT_SEEN)
        return original(path, *args, **kwargs)

    return load_package


PATCHES = (
    Patch("torch._inductor.debug:aot_inductor_minifier_wrapper", _compile_and_package),
    Patch("torch._inductor.package:load_package", _load_package),
)
