"""The fast path, which accepts a launch that passes in the way that the earlier ones did.

Whatever a site has needed, a later launch is checked in one way. A `BandProgram` computes a band of
right values for each output from the launch's own inputs, and `all_inside` turns those into one
flag, which is the only thing read from the device. The bands lie around eager's values while the
kernel matches those, and else come from the running error estimate.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.comparing import Band, Fit, all_inside, has_nan, plain
from ..base.errors import ignoring, reraise_interrupt
from ..base.isolation import no_grad_or_autocast
from ..trace.asserts import may_assert
from ..trace.ops import tensors_in
from ..trace.record import Reference, record
from ..trace.tape import Tape
from .codegen import BandForms, Bands, FunctionText, RowTiling, folded, text_of
from .decide import Criteria, Decision, Hints, allowances_around_eager, decide, magnifying_op
from .estimate import Estimate, Source, estimate_of, has_spread
from .replay import FAILURES, Replay, Roundings

# None of these constants can change a verdict. They decide only what is worth preparing.
# Sizes that a site remembers, the oldest going first. Serving engines have a few dozen buckets.
SIGNATURES = 32
# Generating code costs more than a decision, so it waits until the same sizes have come twice,
# unless they are known to repeat.
# Where the reference itself can serve, it saves only half of a small run, and waits longer.
_SIGHTINGS, _SIGHTINGS_IF_PLAIN = 2, 4
# Nothing bounds the memory of a program, and the estimate may take another course at far larger
# sizes. So a program serves launches up to twice those that it was made for, or as large as a tile.
_GROWTH, _SMALL_ELEMENTS = 2, 1 << 20
# Most sites only ever see one or two sets of sizes, and need no program for any others. For the
# rest, two sizes make a line and a third tests it. Sizes of 0 and 1 broadcast, and are on no line.
_FIRST_WAIT, _SAMPLES, _SMALLEST = 2, 3, 2
# Estimates spent on finding the error terms that a site can do without, enough to bisect for half a
# dozen; and how often it may turn out to need more before it gets them all.
_PRUNING_TRIALS, _PRUNINGS = 48, 4


class BandProgram(NamedTuple):
    """Computes the bands of a launch. It holds no tensor but small CPU constants.

    With a `tiling`, the function gives no bands, and in place of alarms the inputs of a second
    function, which gives both for a few rows.
    """

    dtypes: list[torch.dtype]  # of the outputs
    function: Bands
    tiling: tuple[RowTiling, Bands] | None = None

    @classmethod
    def generated(cls, reference: Tape, inputs: Sequence[Any], bands: Bands) -> BandProgram:
        """Straight-line code for inputs with the `signature` of these."""
        tape, forms = _traced(bands, inputs)
        tape, shapes = folded(tape), [reference.values[slot].shape for slot in reference.outputs]
        if (tiling := RowTiling.of(tape, shapes)) is None:
            return cls(_dtypes(reference), text_of(tape, len(inputs), forms).function())
        start, end = tiling.cut(tape)
        by_tiles = tiling, text_of(end, len(end.inputs), forms).function()
        return cls(_dtypes(reference), text_of(start, len(inputs)).function(), by_tiles)

    def fit(self, arguments: Sequence[Any], actual: Sequence[Tensor]) -> Fit:
        if [output.dtype for output in actual] != self.dtypes:
            return Fit.OUTSIDE
        bands, others = self.function(*arguments)
        if self.tiling is None:
            return all_inside(actual, bands, others)
        (rows, end), fit = self.tiling, Fit.INSIDE
        for tile in rows.tiles([*actual, *others]):
            if not (found := all_inside(tile[: len(actual)], *end(*tile[len(actual) :]))):
                return found
            fit = max(fit, found)
        return fit


class FastPath:
    """Remembers how a site's earlier launches passed, so that later ones pass with less work.

    `accepts` can only pass a launch. One that it does not pass goes to `decide`, which this class
    learns from. What it has learned may help that decision to pass a launch, but an output fails
    only in a decision without such hints. No allowance is carried from one launch to the next, and
    no tensor of a launch is kept.

    A launch gets the first of these programs that suits it: code generated for its very sizes, code
    for all the sizes along a line, or the reference itself if the kernel has always matched eager.
    """

    def __init__(
        self, reference: Reference, criteria: Criteria, pinned: Collection[int] | None = None
    ) -> None:
        """`pinned` is as for `Judge`. If the `criteria` say `will_repeat`, the first sizes do."""
        self._reference, self._criteria, self._pinned = reference, criteria, pinned or ()
        self.ill_conditioned: str | None = None  # the op that made the last decision prove little
        self._roundings: Roundings = frozenset()  # that a decision tries first
        self._searches = 0  # launches that would have gained from better roundings
        self._has_failed = False  # whether the last decision did
        # The roundings that the estimate makes in the programs. None while eager's values serve.
        self._estimated: Roundings | None = None
        self._muted: frozenset[Source] | None = None
        self._prunings = 0
        self._offsets_matter = False
        self._sightings: dict[Hashable, int] = {}
        self._programs: dict[Hashable, BandProgram] = {}
        self._line: _SizeLine | None = None
        self._samples: list[_SizeSample] = []
        # New sizes to let pass before the next samples are taken, and the wait after that.
        self._waiting, self._wait = (math.inf if pinned is None else _FIRST_WAIT), _FIRST_WAIT
        self._plain: BandProgram | None = None
        self._most_elements = 0  # of a launch that the plain program serves

    def accepts(self, inputs: Sequence[Any], actual: Sequence[Tensor]) -> Fit | None:
        """Whether the outputs lie in their bands. None if no program can tell."""
        try:
            program, arguments = self._program_for(inputs, actual)
            if program is None:
                return None
            has_modes = torch.is_grad_enabled() or torch._C._is_any_autocast_enabled()
            if has_modes and program is not self._plain:  # the reference may depend on those
                with no_grad_or_autocast():
                    fit = program.fit(arguments, actual)
            else:
                fit = program.fit(arguments, actual)
        except FAILURES as error:
            reraise_interrupt(error)
            return None  # recording the reference will tell whether the error is its own
        # Only eager can tell whether a NaN comes of this kernel's own choice of roundings.
        if fit is Fit.INSIDE_MAYBE_NAN and self._estimated and has_nan(actual):
            return None
        return fit

    def decide(
        self,
        tape: Tape,
        inputs: Sequence[Any],
        actual: Sequence[Tensor],
        eager: Sequence[Tensor],
        criteria: Criteria,
        failed_outputs: Mapping[int, bool] | None = None,
    ) -> Decision:
        """The decision on a launch that was not accepted.

        `failed_outputs` is for the later tiles of a launch that has failed, as in `Hints`.
        """
        failed = failed_outputs or {}
        # A search for roundings that keeps finding none is made at the 1st, 2nd, 4th... need.
        search = not failed and (self._searches + 1).bit_count() == 1
        hints = Hints(self._roundings.intersection(tape.rounding_points), search, failed)
        if self._has_failed and not failed:  # it will probably fail, and need not do so twice
            hints = Hints()
        decision = decide(tape, inputs, actual, eager, criteria, hints)
        self._searches += decision.missed_many and bool(tape.rounding_points)
        if hints != Hints() and (decision.suspects or decision.wrong.keys() - failed.keys()):
            decision = decide(tape, inputs, actual, eager, criteria, Hints(failed_outputs=failed))
        self._has_failed = bool(decision.wrong)
        if decision.unlike_eager:
            self._roundings = decision.roundings
        # A graph's bands are the same however its launches fare.
        if (decision.passed or tape.of_graph) and not failed:
            self._learn(decision)
        return decision

    def _program_for(
        self, inputs: Sequence[Any], actual: Sequence[Tensor]
    ) -> tuple[BandProgram | None, Sequence[Any]]:
        sizes = signature(inputs, self._offsets_matter) if self._sightings else None
        if program := self._programs.get(sizes):
            return program, inputs
        if self._line and (numbers := self._line.arguments(inputs)) is not None:
            return self._line.program, (*inputs, *numbers)
        if self._plain is None or _elements(inputs, actual) > self._most_elements:
            return None, ()
        # Sizes that keep coming go to the decision once, for the tape that their code is made from.
        is_due = sizes is not None and self._count(sizes) == _SIGHTINGS_IF_PLAIN
        return None if is_due else self._plain, inputs

    def _count(self, sizes: Hashable) -> int:
        count = self._sightings[sizes] = self._sightings.get(sizes, 0) + 1
        if len(self._sightings) > SIGNATURES:
            del self._sightings[oldest := next(iter(self._sightings))]
            self._programs.pop(oldest, None)
        return count

    def _learn(self, decision: Decision) -> None:
        tape, unlike = decision.tape, decision.unlike_eager
        self.ill_conditioned = magnifying_op(decision) if unlike and decision.passed else None
        if (unlike and not decision.estimate_serves) or self._criteria.comparator is not None:
            return
        if (unlike or tape.of_graph) and self._estimated != decision.roundings:
            self._estimated = decision.roundings
            self._drop_programs()
        self._plain = None
        if self._estimated is None and _may_run_unrecorded(tape):
            self._plain = _plain_program(self._reference, tape, self._criteria)
            elements = _elements(decision.inputs, decision.actual)
            self._most_elements = max(_GROWTH * elements, _SMALL_ELEMENTS)
        if tape.reusable and (self._estimated is None or self._criteria.tolerances is None):
            self._prepare(decision)

    def _prepare(self, decision: Decision) -> None:
        tape, inputs = decision.tape, decision.inputs
        if not self._has_room(tape, decision.criteria):
            return
        # A site's first launch has just waited for the compiler, so preparing shows least there.
        is_first = self._criteria.will_repeat and not self._sightings
        needed = 1 if is_first or decision.criteria.will_repeat else _SIGHTINGS
        self._offsets_matter |= tape.reads_past_views
        sizes, bands = signature(inputs, self._offsets_matter), functools.partial(self._bands, tape)
        count = self._count(sizes)
        self._waiting -= count == 1 and not self._plain
        takes_sample = count == 1 and self._waiting < 0
        is_due = count >= (_SIGHTINGS_IF_PLAIN if self._plain else needed)
        if (takes_sample or is_due) and self._estimated is not None and not has_spread(tape):
            self._prune(functools.partial(Estimate, tape, inputs, self._estimated), decision.actual)
        if takes_sample and not (self._line and self._line.arguments(inputs) is not None):
            try:
                self._samples.append(_size_sample(tape, inputs, bands, self._pinned))
                if len(self._samples) == _SAMPLES:
                    self._line, self._samples = _SizeLine(self._samples, self._pinned), []
            except FAILURES as error:
                reraise_interrupt(error)
                self._samples, self._waiting, self._wait = [], self._wait, 4 * self._wait
        if is_due and sizes not in self._programs:
            with ignoring(*FAILURES):
                self._programs[sizes] = BandProgram.generated(tape, inputs, bands)

    def _has_room(self, tape: Tape, criteria: Criteria) -> bool:
        """Making a program computes the launch's bands, while eager's outputs are still held."""
        if self._estimated is None:
            return 2 * tape.peak_bytes() <= criteria.max_bytes
        # A launch that equals eager has passed without showing that the estimate fits.
        return criteria.has_room_for_estimate(tape)

    def _bands(self, tape: Tape, *inputs: Any) -> tuple[list[Band], list[Tensor]]:
        if self._estimated is None:
            replay, allowances = Replay(tape, inputs, None), allowances_around_eager(tape)
            return _around_eager(self._criteria, allowances, replay.run()), replay.alarms
        estimate = estimate_of(tape, inputs, self._estimated, self._muted or ())
        return estimate.bands(), estimate.alarms

    def _prune(self, estimate: Callable[..., Estimate], actual: Sequence[Tensor]) -> None:
        """Mutes the error terms that this launch, and those before it, pass without."""

        def holds(replay: Estimate, share: float = 1) -> bool:
            """Whether every output is within this share of the estimate."""
            with ignoring(*FAILURES):
                bands = [band.times(share) for band in replay.bands()]
                return bool(all_inside(actual, bands, replay.alarms))
            return False

        if self._muted is not None and (not self._muted or holds(estimate(self._muted))):
            return
        # Keep half of the estimate to spare where that fits, or the next launch would miss.
        share = 0.5 if holds(whole := estimate(), 0.5) else 1
        if share == 1 and not holds(whole := estimate()):
            return
        self._prunings += 1
        sources = [s for s in whole.sources if self._muted is None or s in self._muted]
        del whole  # it holds the outputs and their errors
        groups = [sources] if self._prunings <= _PRUNINGS else []
        muted = frozenset[Source]()
        for _ in range(_PRUNING_TRIALS):
            if not groups:
                break
            group = groups.pop()
            if holds(estimate(muted.union(group)), share):
                muted = muted.union(group)
            elif len(group) > 1:
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]
        self._muted = muted
        self._drop_programs()

    def _drop_programs(self) -> None:
        self._programs, self._line, self._samples = {}, None, []


def signature(inputs: Sequence[Any], with_offsets: bool) -> Hashable:
    """All that a reusable tape depends on. The count tells when two inputs are one tensor."""
    parts: list[Any] = []
    addresses = set()
    for given in inputs:
        if isinstance(given, Tensor):
            offset = with_offsets and given.storage_offset()
            parts += (given.shape, given.stride(), given.dtype, given.get_device(), offset)
            addresses.add(given.data_ptr())
        else:
            parts.append(repr(given))
    return len(addresses), *parts


def _may_run_unrecorded(tape: Tape) -> bool:
    """Whether the reference, with no recorder around it, is safe and gives eager's right values."""
    return not tape.random and not any(
        step.saved_extremum
        or (may_assert(step.op) and tape.values[step.results[0]].device.type != "cpu")
        for step in tape.steps
    )


def _plain_program(reference: Reference, tape: Tape, criteria: Criteria) -> BandProgram:
    """The reference itself as a program, which serves at any sizes."""
    dtypes, allowances = _dtypes(tape), allowances_around_eager(tape)

    def function(*inputs: Any) -> tuple[list[Band], list[Tensor]]:
        values = reference(*inputs)
        if [value.dtype for value in values] != dtypes:
            raise ValueError("the allowances are for other dtypes")
        return _around_eager(criteria, allowances, values), []

    return BandProgram(dtypes, function)


def _around_eager(
    criteria: Criteria, allowances: Sequence[float], values: Sequence[Tensor]
) -> list[Band]:
    bands = list(map(Band, values, allowances))
    for at, value in enumerate(values if criteria.tolerances else ()):
        if fixed := criteria.fixed(value.dtype):
            # The short comparison rounds up to four times, which must not widen the tolerance.
            share = 1 - 4 * torch.finfo(plain(value).dtype).eps
            bands[at] = Band(value, fixed[0] * share, plain(value).new_full((), fixed[1] * share))
    return bands


def _dtypes(tape: Tape) -> list[torch.dtype]:
    return [tape.values[slot].dtype for slot in tape.outputs]


def _elements(inputs: Sequence[Any], actual: Sequence[Tensor]) -> int:
    return sum(value.numel() for value in (*inputs, *actual) if isinstance(value, Tensor))


def _traced(bands: Bands, inputs: Sequence[Any]) -> tuple[Tape, BandForms]:
    """The tape of `bands` and their forms, as `text_of` takes them."""
    forms: list[tuple[float, bool]] = []

    def function(*given: Any) -> list[Tensor]:
        found, alarms = bands(*given)
        forms.extend((band.relative, band.absolute is not None) for band in found)
        return tensors_in((found, alarms))

    tape = record(function, inputs)[1]
    if not tape.reusable:
        raise ValueError("other inputs may run other ops")
    return tape, forms


class _SizeSample(NamedTuple):
    """The code for one launch, with nothing folded. It holds no tensor of that launch."""

    fixed: Hashable  # what must be the same at every size
    numbers: list[int]  # sizes, strides and integer inputs
    dtypes: list[torch.dtype]
    code: FunctionText


def _size_sample(
    reference: Tape, inputs: Sequence[Any], bands: Bands, pinned: Collection[int]
) -> _SizeSample:
    tape, forms = _traced(bands, inputs)
    if tape.reads_past_views:
        raise ValueError("the program depends on where its inputs lie")
    code = text_of(tape, len(inputs), forms)
    return _SizeSample(*_described(inputs, pinned), _dtypes(reference), code)


class _SizeLine:
    """One program for all the sizes along a line, such as every number of tokens.

    A server's sizes are always new, so code for one set of sizes would never be used. If the code
    of three samples has the same text, and each number in it follows the sizes linearly, those
    numbers become its parameters. Otherwise the constructor raises ValueError.

    An allowance that grows with the sizes, as a sum's does, keeps the value that it has in the
    smallest sample, and the program then serves no smaller launch.
    """

    def __init__(self, samples: Sequence[_SizeSample], pinned: Collection[int]) -> None:
        self._pinned = pinned
        if len({(s.fixed, *s.dtypes, s.code.parameters, s.code.lines) for s in samples}) > 1:
            raise ValueError("the programs differ")
        varying = [
            (max(own) - min(own), at)
            for at, own in enumerate(zip(*(s.numbers for s in samples), strict=True))
            if len(set(own)) == len(samples) and min(own) >= _SMALLEST
        ]
        self._at = min(varying)[1]  # the number that the others follow
        samples = sorted(samples, key=lambda sample: sample.numbers[self._at])
        first, self._sizes = samples[0], [sample.numbers[self._at] for sample in samples]
        self._fixed, self._smallest = first.fixed, _SMALLEST
        self._numbers = self._linear([sample.numbers for sample in samples])
        rules = {}
        for name in first.code.namespace:
            values = [sample.code.namespace[name] for sample in samples]
            if all(_is_same(values[0], other) for other in values[1:]):
                continue
            if name not in first.code.allowances or not _is_real(values[0]):
                rules[name] = self._linear(values)
            elif (allowances := list(map(float, values))) != sorted(allowances):
                raise ValueError("an allowance shrinks as the sizes grow")
            else:
                self._smallest = self._sizes[0]
        self._rules = list(rules.values())
        code = first.code._replace(parameters=(*first.code.parameters, *rules))
        self.program = BandProgram(first.dtypes, code.function())

    def arguments(self, inputs: Sequence[Any]) -> list[Any] | None:
        """What the program takes after these inputs. None if they are not on the line."""
        fixed, numbers = _described(inputs, self._pinned)
        if fixed != self._fixed:
            return None
        size = numbers[self._at]
        if self._smallest <= size <= _GROWTH * self._sizes[-1] and numbers == self._numbers(size):
            return [rule(size) for rule in self._rules]
        return None

    def _linear(self, values: Sequence[Any]) -> Callable[[int], Any]:
        """A function of the size that gives these values: integers, or lists of them."""
        first, (start, second, *_) = values[0], self._sizes
        if all(_is_same(first, other) for other in values[1:]):
            return lambda size: first
        if isinstance(first, (list, tuple)):
            rules = [self._linear(items) for items in zip(*values, strict=True)]
            return lambda size: [rule(size) for rule in rules]
        if isinstance(first, Tensor) and not first.dim() and first.is_cpu:
            # The code generator has made a tensor of a number.
            values = [int(v) if float(v).is_integer() else None for v in values]
        if all(type(value) is int for value in values):
            slope = (values[1] - values[0]) // (second - start)
            base = values[0] - slope * start
            if [base + slope * size for size in self._sizes] == list(values):
                return lambda size: base + slope * size
        raise ValueError("an argument does not follow the sizes")


def _described(inputs: Sequence[Any], pinned: Collection[int]) -> tuple[Hashable, list[int]]:
    fixed: list[Any] = []
    numbers: list[int] = []
    addresses = set()
    for position, given in enumerate(inputs):
        if isinstance(given, Tensor):
            shape = given.shape
            fixed += (given.dtype, given.get_device(), len(shape), shape.count(1), 0 in shape)
            numbers += (*shape, *given.stride())
            addresses.add(given.data_ptr())
        elif type(given) is int and position not in pinned:
            numbers.append(given)
        else:
            fixed.append(repr(given))
    return (len(addresses), len(numbers), *fixed), numbers


def _is_real(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not value.dim() and value.is_floating_point()
    return type(value) is float


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dtype == second.dtype and torch.equal(first, second)
    return type(first) is type(second) and bool(first == second or repr(first) == repr(second))
