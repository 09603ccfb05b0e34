"""`assert_matches`: checks any callable on tensors against a PyTorch function, with no tolerance.

`trials/` takes the example apart and derives inputs from it, `search.py` chooses among those, and
`attempt.py` runs and judges one. This file has the entry point, and the words for what was found.
"""

from __future__ import annotations

import ast
import difflib
import functools
import linecache
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from torch import Tensor, nn
from tqdm import tqdm

from ...base import launch_watch
from ...base.errors import InputError, ignoring
from ...base.log import counted, listing, logger, printable
from ...report.conclusion import PARTIAL, VERIFIED
from ...report.findings import Finding, Place, undecided_entry
from ...report.records import AccuracyError, Failure, KernelRecord
from ...report.results import Report
from ...trials import LAYOUTS
from ...trials.call import INCOMING, KERNEL, RESULT, PairedCall
from ...trials.example import MASKS, STYLES, Trial, axes_of
from .attempt import PASSED, REFUSED, UNDECIDED
from .search import FLOATS, VARIATIONS, Found, Search

# The keys of a trial that take only some values, by their last word, with a phrase for each value.
_CHOICES: dict[str, Mapping[Any, str]] = {
    "values": {style: words for style, (words, _) in STYLES.items()},
    "layout": {layout: words for layout, (_, words) in LAYOUTS.items()},
    "masks": MASKS,
    "dtype": {name: name for name in FLOATS[1:]},
    "call": {
        2: "a second call",
        "interleaved": "another call between its forward and its backward",
    },
    INCOMING: {
        "ones": "an incoming gradient of ones, expanded from one number",
        "padded": "an incoming gradient that is a slice of a wider tensor",
        "transposed": "an incoming gradient that is transposed in memory",
        "first": "a gradient for the first result only",
        "last": "a gradient for the last result only",
    },
}
# So many reasons for a refusal are printed. `MatchReport.trials` has them all.
_MOST_REASONS = 8


class MatchReport(Report):
    """What `assert_matches` returns. Printing it tells what was tried and what was refused.

    `trials` has an entry for each input: how it differs from the example, in the form that `only=`
    takes; its outcome; and the reason, unless it passed.
    """

    def __init__(self, searches: Sequence[Search]) -> None:
        results = (pair for search in searches for pair in search.results.items())
        self.trials = [(dict(trial), result.status, result.reason) for trial, result in results]
        record = _record(searches[0])
        record.passed = sum(status == PASSED for _, status, _ in self.trials)
        record.skipped = len(self.trials) - record.passed
        super().__init__([record], finished=True)
        self._missing = list(dict.fromkeys(gap for own in searches for gap in _gaps(own)))
        heading = f"{record.name} matches its reference in {counted(record.passed, 'trial')}."
        self._lines = [heading, *_summary(searches), *(f"missing: {gap}" for gap in self._missing)]

    @property
    def conclusion(self) -> str:
        return PARTIAL if self._missing else VERIFIED

    @property
    def missing(self) -> list[str]:
        return self._missing

    def __str__(self) -> str:
        return "\n  ".join(map(printable, [*self._lines, f"Conclusion: {self.conclusion}."]))

    __repr__ = __str__
    _repr_html_ = None  # type: ignore[assignment]


def assert_matches(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    args: Sequence[Any] | Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    vary: bool | Collection[str] = True,
    overwrites: Collection[str] = (),
    fixed: Collection[str | int] = (),
    inputs: Iterable[Sequence[Any]] = (),
    only: Trial | None = None,
    seed: int = 0,
) -> MatchReport:
    """Checks that `fn(*args, **kwargs)` computes what `reference(*args, **kwargs)` does.

    It compares the results, the arguments afterwards, and every gradient: on `args`, and then on
    inputs derived from them. The arguments, the modules and torch's generators stay as they were.

    - `vary`: False, or some of "gradients", "sizes", "values", "dtypes", "configs" and "layouts".
    - `overwrites`: the arguments that `fn` may destroy, by name, and "grad_output" or "result".
    - `fixed`: what `fn` takes only as it is: an argument, such as "cos"; one of its sizes, such as
      "q.size(3)"; or every size that equals a number.
    - `inputs`: further tuples of arguments, which are tried as they are.
    - `only`: the one derived input to try, as a failure prints it.

    Raises `AccuracyError` for a mismatch, or if the given arguments cannot be judged. Raises
    `ValueError` if either function does not take them.
    """
    __tracebackhide__ = True
    if not (callable(fn) and callable(reference)):
        raise InputError("assert_matches takes the kernel, the reference, and a tuple of arguments")
    kinds = VARIATIONS if vary is True else _names(vary or ())
    overwrites, fixed, name = _names(overwrites), _names(fixed), _name_of(fn)
    _require_known("vary", kinds, VARIATIONS)
    searches: list[Search] = []
    with tqdm(desc=f"Checking {name}", unit=" inputs", disable=None, leave=False, delay=1) as bar:
        for number, own in enumerate([args, *inputs]):
            call = PairedCall((fn, reference), own, kwargs or {})
            search = Search(name, call, overwrites, fixed, seed, bar.update)
            searches.append(search)
            given = f"inputs[{number - 1}]" if number else "the example"
            try:
                if number:
                    _require(search, {}, given)
                else:
                    _check_example(search, kinds, only)
            except Found as found:
                failure = _failure(search, search.shrunk(*found.args), given, sys._getframe(1))
                raise AccuracyError([failure]) from None
    report = MatchReport(searches)
    logger.info(str(report))
    return report


def _check_example(search: Search, kinds: Collection[str], only: Trial | None) -> None:
    __tracebackhide__ = True
    call, axes = search.call, axes_of(search.call.tensors)
    sizes = [*map(str, axes), *(axis.size for axis in axes)]
    _require_known("overwrites", search.overwrites, [*call.tensors, INCOMING, RESULT])
    _require_known("fixed", search.fixed, [*call.tensors, *call.numbers, *sizes])
    _require(search, {}, "the example")
    if only is None:
        _require(search, {"call": 2}, "a second call")
        if kinds:
            search.vary(kinds)
        return
    keys = ["values", "masks", "dtype", "requires_grad", INCOMING, "config", "call"]
    keys += (f"{name}.{key}" for name in call.tensors for key in ("values", "layout", "label"))
    keys += (f"{name}.value" for name in call.numbers)
    _require_known("only", only, [*keys, *search.example.dimensions])
    _require_known("only", only.get("requires_grad", ()), list(call.tensors))
    for key, value in only.items():
        _require_known("only", [value], list(_CHOICES.get(key.rpartition(".")[2], [value])))
    _require(search, only, "that input")


def _require(search: Search, trial: Trial, what: str) -> None:
    """For the inputs that the user has chosen: anything but a pass is an error."""
    __tracebackhide__ = True
    if search.passes(trial):
        return
    result = search.result(trial)
    if result.status == UNDECIDED:
        raise AccuracyError([undecided_entry(_record(search), result.reason)])
    is_kernel = result.status == REFUSED
    text = f"{search.name if is_kernel else 'the reference'} does not take {what}: {result.reason}"
    on_cpu = all(tensor.is_cpu for tensor in search.call.tensors.values())
    if is_kernel and on_cpu and "triton" in sys.modules and not launch_watch.is_served.is_set():
        text += "\nTo run Triton kernels without a GPU, set ACCCHECK_INTERPRET=1."
    raise InputError(text) from result.error


def _record(search: Search) -> KernelRecord:
    return KernelRecord(name=search.name, backend="handwritten", id=search.name)


def _failure(search: Search, trial: Trial, given: str, caller: FrameType) -> Failure:
    result = search.result(trial)
    notes = [*result.lines, f"Input: {result.inputs}"]
    if trial:
        notes.append(f"The example itself passes.{_nearby(search, trial)}")
        notes += ["To try just this input, as a regression test:", f"    {_pasted(caller, trial)}"]
    return Finding(
        kind=result.kind,
        name=search.name,
        id=search.name,
        invocation=0,
        what=f"{result.reason}, " + (f"with {_changes(search, trial)}" if trial else f"on {given}"),
        mismatches=list(result.mismatches.values()),
        labels=list(result.mismatches),
        place=Place(backward=result.backward),
        notes=notes,
        details={"trial": dict(trial)},
    ).as_failure()


def _changes(search: Search, trial: Trial) -> str:
    """How a trial differs from the example, as a phrase."""
    return " and ".join(_change(search, key, value) for key, value in trial.items())


def _change(search: Search, key: str, value: Any) -> str:
    subject, _, aspect = key.rpartition(".")
    if dimension := search.example.dimensions.get(key):
        return f"{key} = {value}, not {dimension.size}"
    if aspect == "requires_grad":
        return f"requires_grad on {', '.join(value) or 'no argument'}"
    words = _CHOICES[aspect][value] if aspect in _CHOICES else value
    return {
        "values": f"{words} in {subject}" if subject else words,
        "layout": f"{subject} {words}",
        "value": f"{subject} = {words}, not {search.call.numbers.get(subject)}",
        "label": f"some of {subject} equal to {words}",
        "dtype": f"{words}, not {search.example.dtype}",
        "config": f"autotune config {words}",
    }.get(aspect, words)


def _nearby(search: Search, trial: Trial) -> str:
    """The other sizes that passed, if a size is all that the failure needs."""
    names = trial.keys() & search.example.dimensions
    if len(names) != 1:
        return ""
    name, passed = names.pop(), [own for own, _ in search.trials(passed=True)]
    alike = (own for own in passed if all(own.get(k) == trial[k] for k in trial if k != name))
    sizes = {own[name] for own in alike if name in own}
    nearest = sorted(sorted(sizes, key=lambda size: abs(size - trial[name]))[:5])
    passing = f" So does {name} = {', '.join(map(str, nearest))}." if nearest else ""
    return f"{passing} If the kernel is for one size only, pass fixed=[{name!r}]."


def _pasted(caller: FrameType, trial: Trial) -> str:
    """The user's own call, with `only=`."""
    call: Any = ast.parse("acccheck.assert_matches(fn, reference, args)", mode="eval").body
    with ignoring(SyntaxError):
        tree = ast.parse("".join(linecache.getlines(caller.f_code.co_filename)))
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            is_here = node.lineno <= caller.f_lineno <= (node.end_lineno or node.lineno)
            if is_here and ast.unparse(node.func).endswith("assert_matches"):
                call = node
    call.keywords = [own for own in call.keywords if own.arg not in ("only", "vary", "inputs")]
    call.keywords.append(ast.keyword("only", ast.parse(repr(dict(trial)), mode="eval").body))
    return ast.unparse(call)


def _summary(searches: Sequence[Search]) -> Iterator[str]:
    search, passed = searches[0], searches[0].trials(passed=True)
    compared = list(dict.fromkeys(label for _, result in passed for label in result.compared))
    yield f"Compared: {listing(compared[:12], len(compared))}"
    floats = (name for name, tensor in search.call.arguments.items() if tensor.is_floating_point())
    if without := [name for name in floats if not any(name in own.gradients for _, own in passed)]:
        yield f"No gradient was compared for: {', '.join(without)}"
    if len(searches) > 1:
        yield f"Your own inputs: {len(searches) - 1}"
    tried = list(dict.fromkeys(change for trial, _ in passed for change in trial.items()))
    keys = {key for key, _ in tried}
    if keys <= {"call"}:
        yield "No input was derived from the example."
        return
    for key in sorted(keys):
        shown = [("+".join(v) or "none") if type(v) is tuple else v for k, v in tried if k == key]
        ordered = sorted(shown) if all(type(value) is int for value in shown) else shown
        yield f"Tried {key}: {', '.join(map(str, ordered))}"
    changing = {axis for own in search.example.dimensions.values() for axis in own.axes}
    if kept := [str(axis) for axis in axes_of(search.call.arguments) if axis not in changing]:
        yield f"Kept, as the reference or `fixed` demands: {', '.join(kept)}"
    reasons: dict[tuple[str, str], list[str]] = {}
    for trial, result in search.trials(passed=False):
        # What a trial has in common with one that passed is not why it was turned down.
        if words := _changes(search, dict(own for own in trial.items() if own not in tried)):
            group = reasons.setdefault((result.status, result.reason), [])
            group += [] if words in group else [words]
    for (status, reason), group in list(reasons.items())[:_MOST_REASONS]:
        more = f"; and {len(group) - 3} more" if len(group) > 3 else ""
        yield f"{status.capitalize()}: {'; '.join(group[:3])}{more} ({reason})"
    if len(reasons) > _MOST_REASONS:
        yield f"{len(reasons) - _MOST_REASONS} more reasons are in the report's `trials`."


def _gaps(search: Search) -> Iterator[str]:
    """What differs and was not judged, and the example's gradients that were not compared."""
    call, result = search.call, search.result({})
    for name, tensor in call.tensors.items():
        if tensor.requires_grad and result.has_backward and name not in result.gradients:
            why = "the kernel has no backward"
            if name in call.unpaired:
                other = "reference" if name in call.held[KERNEL] else "kernel"
                why = f"the {other} has no parameter of that name, or with those values"
            yield f"the gradient of {name} was not compared: {why}"
    for trial, own in search.trials(passed=False):
        if own.status == UNDECIDED:
            yield f"only={trial} could not be judged: {own.reason}"
    for form in result.unknown:
        yield f"the reference has a gradient for a tensor of {form}; pass it as an argument"


def _names(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | int) else list(given)


def _name_of(function: Any) -> str:
    """A function's name, a custom op's, or the class of a module or an `autograd.Function`."""
    function = function.func if isinstance(function, functools.partial) else function
    if isinstance(owner := getattr(function, "__self__", None), type | nn.Module):
        function = owner
    return getattr(function, "__name__", getattr(function, "_name", type(function).__name__))


def _require_known(keyword: str, given: Iterable[Any], known: Sequence[Any]) -> None:
    for item in given:
        if item not in known:
            texts = [str(own) for own in dict.fromkeys(known)]
            close = difflib.get_close_matches(str(item), texts, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(texts)}"
            raise InputError(f"{keyword}= has {item!r}, which is not known here; {hint}")
