"""The failures that a project has chosen to live with."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import pytest

from ..report.records import Failure


@dataclass(frozen=True)
class KnownFailures:
    patterns: tuple[str, ...]

    @classmethod
    def read(cls, config: pytest.Config) -> KnownFailures:
        lines = list(config.getini("acccheck_known_failures"))
        for name in config.getoption("acccheck_known_failures"):
            try:
                lines += (config.invocation_params.dir / name).read_text("utf-8-sig").splitlines()
            except (OSError, UnicodeError) as error:
                raise pytest.UsageError(f"--acccheck-known-failures: {error}") from None
        patterns = (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)
        return cls(tuple(dict.fromkeys(filter(None, patterns))))

    def __contains__(self, failure: Failure) -> bool:
        return any(_matches(pattern, failure) for pattern in self.patterns)

    def unused(self, failures: Sequence[Failure]) -> list[str]:
        return [p for p in self.patterns if not any(_matches(p, f) for f in failures)]


def _matches(pattern: str, failure: Failure) -> bool:
    return failure.stable_id == pattern or fnmatchcase(failure.stable_id, pattern)
