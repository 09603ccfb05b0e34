"""`assert_matches`: checks any callable on tensors against a PyTorch function, with no tolerance.

`call.py` takes the example apart, `search.py` chooses inputs with the help of `trials/`, and
`attempt.py` runs and judges one. This file has the entry point, and the words for what was found.
"""

from __future__ import annotations

import ast
import difflib
import functools
import inspect
import linecache
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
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
from ...trials.example import Trial
from ...trials.layouts import LAYOUTS
from ...trials.values import MASKS, STYLES
from .attempt import INCOMING, RESULT, TrialStatus
from .call import KERNEL, PairedCall
from .search import VARIATIONS, Found, Search

_INCOMING = {
    "ones": "an incoming gradient of ones, expanded from one number",
    "padded": "an incoming gradient that is a slice of a wider tensor",
    "transposed": "an incoming gradient that is transposed in memory",
    "first": "a gradient for the first result only",
    "last": "a gradient for the last result only",
}
_CALLS = {2: "a second call", "interleaved": "another call between its forward and its backward"}
# So many reasons for a refusal are printed. `MatchReport.trials` has them all.
_MOST_REASONS = 8


class MatchReport(Report):
    """What `assert_matches` returns. Printing it tells what was tried and what was refused.

    `trials` has an entry for each input: how it differs from the example, in the form that `only=`
    takes; its outcome; and the reason, unless it passed.
    """

    def __init__(self, name: str, searches: Sequence[Search]) -> None:
        self.trials = [
            (dict(trial), result.status.value, result.reason)
            for search in searches
            for trial, result in search.results.items()
        ]
        passed = sum(status == TrialStatus.PASSED.value for _, status, _ in self.trials)
        counts = {"passed": passed, "skipped": len(self.trials) - passed}
        record = KernelRecord(name=name, backend="handwritten", id=name, **counts)  # type: ignore[arg-type]
        super().__init__([record], finished=True)
        self._missing = list(dict.fromkeys(gap for own in searches for gap in _gaps(own)))
        heading = f"{name} matches its reference in {counted(passed, 'trial')}."
        lines = [*_summary(searches), *(f"missing: {gap}" for gap in self._missing)]
        self._lines = [
            heading,
            *(f"  {line}" for line in lines),
            f"  Conclusion: {self.conclusion}.",
        ]

    @property
    def conclusion(self) -> str:
        return PARTIAL if self._missing else VERIFIED

    @property
    def missing(self) -> list[str]:
        return self._missing

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines))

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
    searches, failure = [], None
    with tqdm(desc=f"Checking {name}", unit=" inputs", disable=None, leave=False, delay=1) as bar:
        for number, own in enumerate([args, *inputs]):
            if not isinstance(own, Tensor | tuple | list):
                raise InputError(f"the arguments must be a tuple, not {type(own).__name__}")
            call = PairedCall(
                (fn, reference), [own] if isinstance(own, Tensor) else own, kwargs or {}
            )
            search = Search(call, overwrites, fixed, seed, bar.update)
            searches.append(search)
            try:
                if number:
                    _require(search, {}, name, f"inputs[{number - 1}]")
                else:
                    _check_example(search, name, kinds, overwrites, fixed, only)
            except Found as found:
                failure = _failure(search, search.shrunk(found.trial), name, number)
                break
    if failure:
        raise AccuracyError([failure])
    report = MatchReport(name, searches)
    logger.info(str(report))
    return report


def _check_example(
    search: Search,
    name: str,
    kinds: Collection[str],
    overwrites: Collection[str],
    fixed: Collection[str | int],
    only: Trial | None,
) -> None:
    __tracebackhide__ = True
    names, tensors = search.call.names, search.call.tensors
    axes = {
        f"{own}.size({dim})": size
        for own, tensor in zip(names, tensors, strict=True)
        for dim, size in enumerate(tensor.shape)
    }
    _require_known("overwrites", overwrites, [*names, INCOMING, RESULT])
    _require_known("fixed", fixed, [*names, *search.call.numbers, *axes, *axes.values()])
    _require(search, {}, name, "the example")
    if only is not None:
        keys = ["values", "masks", "dtype", "requires_grad", INCOMING, "config", "call"]
        keys += (f"{own}.{key}" for own in names for key in ("values", "layout", "label"))
        keys += (f"{own}.value" for own in search.call.numbers)
        _require_known("only", only, [*keys, *(d.name for d in search.example.dimensions)])
        choices: dict[str, Any] = {
            "values": STYLES,
            "masks": MASKS,
            "layout": LAYOUTS,
            "call": _CALLS,
        }
        choices |= {"dtype": ("float32", "float16", "bfloat16"), INCOMING: _INCOMING}
        for key, value in only.items():
            _require_known("only", [value], [*choices.get(key.rpartition(".")[2], [value])])
        _require(search, only, name, "that input")
        return
    _require(search, {"call": 2}, name, "a second call")
    if kinds:
        search.vary(kinds)


def _require(search: Search, trial: Trial, name: str, what: str) -> None:
    """For the inputs that the user has chosen: anything but a pass is an error."""
    __tracebackhide__ = True
    if search.passes(trial):
        return
    result = search.result(trial)
    if result.status is TrialStatus.UNDECIDED:
        record = KernelRecord(name=name, backend="handwritten", id=name)
        raise AccuracyError([undecided_entry(record, result.reason)])
    is_kernel = result.status is TrialStatus.REFUSED
    text = f"{name if is_kernel else 'the reference'} does not take {what}: {result.reason}"
    on_cpu = all(tensor.is_cpu for tensor in search.call.tensors)
    if is_kernel and on_cpu and "triton" in sys.modules and not launch_watch.is_served.is_set():
        text += "\nTo run Triton kernels without a GPU, set ACCCHECK_INTERPRET=1."
    raise InputError(text) from result.error


def _failure(search: Search, trial: Trial, name: str, number: int) -> Failure:
    result = search.result(trial)
    changes = [_words(search, key, value) for key, value in trial.items()]
    given = f"inputs[{number - 1}]" if number else "the example"
    notes = [*result.lines, f"Input: {', '.join(result.inputs)}"]
    if trial:
        notes.append(f"The example itself passes.{_nearby(search, trial)}")
        notes += ["To try just this input, as a regression test:", f"    {_pasted(search, trial)}"]
    finding = Finding(
        kind=result.kind,
        name=name,
        id=name,
        invocation=0,
        what=f"{result.reason}, " + (f"with {' and '.join(changes)}" if trial else f"on {given}"),
        mismatches=list(result.mismatches.values()),
        labels=list(result.mismatches),
        place=Place(backward=result.backward),
        notes=notes,
        details={"trial": dict(trial)},
    )
    return finding.as_failure()


def _words(search: Search, key: str, value: Any) -> str:
    """One change to the example, as a phrase."""
    subject, _, aspect = key.rpartition(".")
    if key == "call":
        return _CALLS[value]
    for dimension in search.example.dimensions:
        if dimension.name == key:
            return f"{key} = {value}, not {dimension.size}"
    match aspect:
        case "values":
            return STYLES[value][0] + (subject and f" in {subject}")
        case "layout":
            return f"{subject} {LAYOUTS[value][1]}"
        case "value":
            return f"{subject} = {value}, not {search.call.numbers[subject]}"
        case "label":
            return f"some of {subject} equal to {value}"
        case "masks":
            return MASKS[value]
        case "dtype":
            return f"{value}, not {str(search.example.dtype).removeprefix('torch.')}"
        case "requires_grad":
            return f"requires_grad on {', '.join(value) or 'no argument'}"
        case "config":
            return f"autotune config {value}"
    return _INCOMING[value]


def _nearby(search: Search, trial: Trial) -> str:
    """The other sizes that passed, if a size is all that the failure needs."""
    names = [d.name for d in search.example.dimensions if d.name in trial]
    if len(names) != 1:
        return ""
    name, sizes = names[0], set()
    for key, result in search.results.items():
        own = dict(key)
        is_alike = all(own.get(other) == trial[other] for other in trial if other != name)
        if result.status is TrialStatus.PASSED and name in own and is_alike:
            sizes.add(own[name])
    nearest = sorted(sorted(sizes, key=lambda size: abs(size - trial[name]))[:5])
    passing = f" So does {name} = {', '.join(map(str, nearest))}." if nearest else ""
    return f"{passing} If the kernel is for one size only, pass fixed=[{name!r}]."


def _pasted(search: Search, trial: Trial) -> str:
    """The user's own call, with `only=`."""
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__name__", "").startswith(__package__):
        frame = frame.f_back
    call: Any = ast.parse("acccheck.assert_matches(fn, reference, args)", mode="eval").body
    with ignoring(SyntaxError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
            is_here = (
                isinstance(node, ast.Call) and node.lineno <= frame.f_lineno <= node.end_lineno
            )
            if is_here and ast.unparse(node.func).endswith("assert_matches"):  # type: ignore[attr-defined]
                call = node
    call.keywords = [own for own in call.keywords if own.arg not in ("only", "vary", "inputs")]
    call.keywords.append(ast.keyword("only", ast.parse(repr(dict(trial)), mode="eval").body))
    return ast.unparse(call)


def _summary(searches: Sequence[Search]) -> Iterator[str]:
    search, tried = searches[0], dict[str, dict[Any, None]]()
    outcomes = [(dict(key), result) for key, result in search.results.items()]
    passed = [(trial, result) for trial, result in outcomes if result.status is TrialStatus.PASSED]
    compared = dict.fromkeys(name for _, result in passed for name in result.compared)
    yield f"Compared: {listing(list(compared)[:12], len(compared))}"
    for trial, _ in passed:
        for key, value in trial.items():
            tried.setdefault(key, {})[value] = None
    floats = zip(search.call.names[: search.call.arguments], search.call.tensors, strict=False)
    gradients = {name for _, result in passed for name in result.gradients}
    if without := [name for name, t in floats if t.is_floating_point() and name not in gradients]:
        yield f"No gradient was compared for: {', '.join(without)}"
    if len(searches) > 1:
        yield f"Your own inputs: {len(searches) - 1}"
    if tried.keys() <= {"call"}:
        yield "No input was derived from the example."
        return
    for key, values in sorted(tried.items()):
        shown = [("+".join(v) or "none") if isinstance(v, tuple) else v for v in values]
        ordered = sorted(shown) if all(type(value) is int for value in shown) else shown
        yield f"Tried {key}: {', '.join(map(str, ordered))}"
    changing = {axis for dimension in search.example.dimensions for axis in dimension.axes}
    call = search.call
    if kept := [
        f"{call.names[at]}.size({dim})"
        for at, tensor in enumerate(call.tensors[: call.arguments])
        for dim in range(tensor.dim())
        if (at, dim) not in changing
    ]:
        yield f"Kept, as the reference or `fixed` demands: {', '.join(kept)}"
    # What a trial has in common with one that passed is not why it was turned down.
    reasons: dict[tuple[TrialStatus, str], list[str]] = {}
    for trial, result in outcomes:
        own = [
            _words(search, k, value) for k, value in trial.items() if value not in tried.get(k, ())
        ]
        if own and result.status is not TrialStatus.PASSED:
            group = reasons.setdefault((result.status, result.reason), [])
            group += (words for words in [" and ".join(own)] if words not in group)
    for (status, reason), group in list(reasons.items())[:_MOST_REASONS]:
        more = f"; and {len(group) - 3} more" if len(group) > 3 else ""
        yield f"{status.value.capitalize()}: {'; '.join(group[:3])}{more} ({reason})"
    if len(reasons) > _MOST_REASONS:
        yield f"{len(reasons) - _MOST_REASONS} more reasons are in the report's `trials`."


def _gaps(search: Search) -> Iterator[str]:
    """What differs and was not judged, and the example's gradients that were not compared."""
    call, result = search.call, search.result({})
    for at, tensor in enumerate(call.tensors):
        if tensor.requires_grad and result.has_backward and call.names[at] not in result.gradients:
            why = "the kernel has no backward"
            if at in call.unpaired:
                other = "reference" if call.held[at - call.arguments][KERNEL] else "kernel"
                why = f"the {other} has no parameter of that name, or with those values"
            yield f"the gradient of {call.names[at]} was not compared: {why}"
    for key, own in search.results.items():
        if own.status is TrialStatus.UNDECIDED:
            yield f"only={dict(key)} could not be judged: {own.reason}"
    for gap in result.gaps:
        yield f"the reference has a gradient for {gap}; pass that tensor as an argument"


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
