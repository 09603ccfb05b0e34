"""Chooses the inputs to try, from what the earlier ones showed, and shrinks one that fails."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ...base.comparing import is_equal
from ...base.errors import OutOfBoundsError
from ...trials import LAYOUTS, edges
from ...trials.call import INCOMING, PairedCall
from ...trials.example import MASKS, Dimension, Example, Trial, ValueKind
from .attempt import FAILED, IMPOSSIBLE, PASSED, REFUSED, Attempt, TrialResult

# What `vary=` can choose from, in the order in which it is tried. `Search` has a method for each.
VARIATIONS = ("gradients", "sizes", "values", "dtypes", "configs", "layouts")
# The float types, the widest first. An example is also tried in those after its own.
FLOATS = ("float64", "float32", "float16", "bfloat16")
# In the estimated seconds of `TrialResult.cost`. A costlier example is made smaller first, and no
# size is tried that would cost more than the second figure, which more than two dimensions share.
_CHEAP, _COSTLY = 0.15, 1.0
# Every size grows to about this, if it can be afforded. It grows on while a block is at least half
# as large, so that it passes the cap of a block that follows it.
_USUAL_REACH = 2048
# Trials with several changes at once, and the most elements of a tensor in them.
_MIXED_TRIALS, _MIXED_ELEMENTS = 8, 2**15
# So many tensors get each change by themselves. Later ones, such as a long list's, are like them.
_SINGLED_OUT = 6


class Found(Exception):
    """Its one argument is a trial that has failed."""


@dataclass
class Search:
    """Tries the example, and then inputs that differ from it in one way, or in a few.

    `results` has every trial so far. A change that proves harmless and useful, such as smaller
    sizes or a gradient for every argument, joins the base that later trials start from.
    `shrunk` undoes again whatever a failure does not need.
    """

    name: str  # the kernel's
    call: PairedCall
    overwrites: Collection[str]
    fixed: Collection[str | int]
    seed: int
    progress: Callable[[], object]
    results: dict[tuple[tuple[str, Any], ...], TrialResult] = field(default_factory=dict)
    _base: dict[str, Any] = field(default_factory=dict)
    _blocks: set[int] = field(default_factory=set)
    # For each dimension, the sizes that passed, with what they cost beside small other sizes.
    _costs: dict[str, dict[int, float]] = field(default_factory=dict)

    @functools.cached_property
    def example(self) -> Example:
        return Example(self.call, self.fixed, self.seed)

    def result(self, trial: Trial) -> TrialResult:
        key = tuple(sorted(trial.items()))
        if key not in self.results:
            try:
                attempt = self._attempt(trial)
            except ValueError as error:
                return self.results.setdefault(key, TrialResult(IMPOSSIBLE, str(error)))
            is_interleaved = trial.get("call") == "interleaved"
            other = self._attempt({**trial, "values": "offset"}) if is_interleaved else None
            self.results[key] = attempt.run(self.overwrites, lambda: other and other.forward())
            self.progress()
        return self.results[key]

    def trials(self, passed: bool) -> list[tuple[dict[str, Any], TrialResult]]:
        """Those so far that passed, or else the others."""
        results = self.results.items()
        return [(dict(key), own) for key, own in results if (own.status == PASSED) == passed]

    def passes(self, trial: Trial) -> bool:
        """Raises `Found` for a failure."""
        result = self.result(trial)
        if result.status == FAILED:
            raise Found(trial)
        constants = (n for launch in result.watch.launches for n in launch.constants.values())
        self._blocks.update(n for n in constants if type(n) is int and n > 4 and n.bit_count() == 1)
        return result.status == PASSED

    def vary(self, kinds: Collection[str]) -> None:
        if "values" in kinds and self.passes({"values": "fresh"}):
            self._base["values"] = "fresh"
        if "sizes" in kinds:
            self._make_cheap()
        choices: list[Trial] = []
        for kind in (kind for kind in VARIATIONS if kind in kinds):
            for change in getattr(self, f"_{kind}")():
                # Sizes are mixed in separately, by what they cost.
                if self.passes({**self._base, **change}) and kind != "sizes" and _mixes(change):
                    choices.append(change)
        dice = random.Random(self.seed)
        for _ in range(_MIXED_TRIALS):
            changes = dice.sample(choices, min(3, len(choices)))
            mixed = {key: value for change in changes for key, value in change.items()}
            self.passes({**self._base, **self._mixed_sizes(dice), **mixed})

    def shrunk(self, trial: Trial) -> Trial:
        """A trial that still fails, with the fewest changes and with sizes near the example's."""
        trial = dict(trial)
        if not trial:  # Taking a given input apart would run the reference many times in vain.
            return trial
        # Gradients that were turned off stay off, since they may be a matter of convention there.
        is_training = any(tensor.requires_grad for tensor in self.call.tensors.values())
        for key in [key for key, value in trial.items() if value != () or not is_training]:
            if self._fails(simpler := {k: value for k, value in trial.items() if k != key}):
                trial = simpler
        if len(trial.get("requires_grad", ())) > 1:
            singles = ({**trial, "requires_grad": (name,)} for name in trial["requires_grad"])
            trial = next(filter(self._fails, singles), trial)
        for name, (size, _, step) in self.example.dimensions.items():
            while trial.get(name, 0) > size + step:
                middle = (trial[name] + size) // (2 * step) * step
                if self._fails(smaller := {**trial, name: middle}):
                    trial = smaller
                else:
                    size = middle
        return trial

    def _fails(self, trial: Trial) -> bool:
        return self.result(trial).status == FAILED

    def _attempt(self, trial: Trial) -> Attempt:
        call, is_example = self.call, trial.keys() <= {"call"}
        inputs = (call.tensors, call.numbers) if is_example else self.example.inputs(trial)
        return Attempt(call, trial, inputs, self.seed)

    def _named(self, kind: ValueKind) -> list[str]:
        """The arguments whose values are of this kind."""
        domains = self.example.domains
        return [name for name in self.call.arguments if domains[name].kind is kind][:_SINGLED_OUT]

    def _values(self) -> Iterator[Trial]:
        noise, first = self._named(ValueKind.NOISE), self.example.data
        if noise or first:
            yield {"values": "offset"}
            yield {"values": "tiny"}
            # Where a function has a kink, its gradient is a matter of convention.
            yield {"values": "ties", "requires_grad": ()}
        for name in dict.fromkeys([*first, *noise[:3]]):
            yield {f"{name}.values": "large"}
            yield {f"{name}.values": "negative"}
        yield from ({f"{name}.values": "far", "requires_grad": ()} for name in first)
        if len(noise) > 1:
            # All their dot products lie below the -10000 with which some kernels mask.
            opposed = {f"{noise[0]}.values": "offset", f"{noise[1]}.values": "far"}
            yield {**opposed, "requires_grad": ()}
        # A mask must also hide whole blocks, which takes a long row.
        masks = [{f"{name}.values": "masked"} for name in noise if name == self.example.logits]
        if self._named(ValueKind.MASK):
            yield from ({"masks": style} for style in MASKS)
            masks.append({"masks": "left"})
        yield from ({**mask, **sizes} for mask in masks for sizes in ({}, *self._long()))
        yield from self.example.options()
        for (name, label), is_default in self.example.labels.items():
            if not is_default or self._knows(name, label):
                yield {f"{name}.label": label}
            else:
                why = "it has no ignore_index, and takes that for a class"
                self.results[((f"{name}.label", label),)] = TrialResult(REFUSED, why)
        if self.passes({**self._base, "values": "offset"}):
            yield {"call": "interleaved"}

    def _knows(self, name: str, label: int) -> bool:
        """Whether the kernel means to ignore this label: with no other, its data has no effect."""
        constants = [*self.call.numbers.values(), *self.call.tensors[name].unique().tolist()]
        constants += (n for own in self.result({}).watch.launches for n in own.constants.values())
        if any(type(constant) is int and constant == label for constant in constants):
            return True
        outputs = []
        for style in ("fresh", "offset"):
            tensors, numbers = self.example.inputs({**self._base, "values": style})
            tensors[name] = torch.full_like(tensors[name], label)
            try:
                outputs.append(Attempt(self.call, {}, (tensors, numbers), 0).forward())
            except OutOfBoundsError:
                return False
            except Exception:  # such as a division by the number of rows that count
                return True
        return all(map(is_equal, *outputs))

    def _gradients(self) -> Iterator[Trial]:
        if not torch.is_grad_enabled():
            return
        floats = [name for name, t in self.call.arguments.items() if t.is_floating_point()]
        singles, others = floats[:_SINGLED_OUT], floats[_SINGLED_OUT:]
        given = [name for name in singles if self.passes({**self._base, "requires_grad": (name,)})]
        given += (name for name in others if self.call.tensors[name].requires_grad)
        yield {"requires_grad": ()}
        trial = {**self._base, "requires_grad": tuple(given)}
        if self.passes(trial) and self.result(trial).gradients:
            self._base = trial
        result = self.result(self._base)
        if result.gradients:
            yield from ({INCOMING: how} for how in ("ones", "padded", "transposed"))
            if len(result.compared) - len(result.gradients) > 1:
                yield from ({INCOMING: how} for how in ("first", "last"))

    def _make_cheap(self) -> None:
        """Halves the largest size that the kernel lets go, for as long as the base is costly."""
        sizes = {name: own.size for name, own in self.example.dimensions.items()}
        while sizes and self.result(self._base).cost > _CHEAP:
            name = max(sizes, key=sizes.__getitem__)
            sizes[name] //= 2
            if sizes[name] >= 16 and self.passes({**self._base, name: sizes[name]}):
                self._base[name] = sizes[name]
            else:
                del sizes[name]

    def _sizes(self) -> Iterator[Trial]:
        least: dict[str, int] = {}
        for name, dimension in self.example.dimensions.items():
            size = self._base.get(name, dimension.size)
            sizes = size * 3 // 4, size - dimension.step, size // 2, 3, 2, 1
            smaller = [n for n in dict.fromkeys(map(dimension.at_least, sizes)) if 0 < n < size]
            yield from ({name: own} for own in smaller)
            # Sizes of one and two hide too much to stand beside a large one.
            for own in sorted(smaller):
                if own > 2 and self.passes({**self._base, **least, name: own}):
                    least[name] = own
                    break
        for name, dimension in self.example.dimensions.items():
            self._grow(name, dimension, {**self._base, **least})

    def _grow(self, name: str, dimension: Dimension, small: Trial) -> None:
        """Tries ever larger sizes. Where the kernel refuses an odd one, a rounder one stands in."""
        own = self._base.get(name, dimension.size)
        costs = self._costs[name] = {small.get(name, own): self.result(small).cost}
        beside = [n for n in edges(self._blocks or [16]) if own < n < _USUAL_REACH and n % 4 == 1]
        near = sorted({own + 1, 2 * own, dimension.size + 1, *beside})
        # No multiples of any block, and each beyond a likely cap: 149, 581, 2309 and so on.
        ladder = [2**power + 2 ** (power - 3) + 5 for power in range(7, 18, 2)]
        share = _COSTLY * min(1, 2 / len(self.example.dimensions))
        refusals, limit = 0, max(share, 3 * self.result(small).cost)
        for size in (*near, *(size for size in ladder if size > near[-1])):
            is_beyond = max(costs) > max(_USUAL_REACH, 2 * max(self._blocks, default=0))
            if is_beyond or refusals > 2 or (size > own + 1 and _predicted(costs, size) > limit):
                break
            refusals += 1
            rounder = size, -(-size // 16) * 16, 2 ** (size - 1).bit_length()
            for n in dict.fromkeys(map(dimension.at_least, rounder)):
                if self.passes(trial := {**small, name: n}):
                    costs[n], refusals = self.result(trial).cost, 0
                    break

    def _mixed_sizes(self, dice: random.Random) -> Trial:
        """For each dimension a size that passed, such that together they are affordable."""
        least = {name: min(costs) for name, costs in self._costs.items()}
        chosen, factor = dict[str, int](), 1.0
        for name, costs in dice.sample(list(self._costs.items()), len(self._costs)):
            cheap = (size for size, cost in costs.items() if cost * factor <= _COSTLY / 2)
            fitting = [n for n in cheap if self._is_small(least | chosen | {name: n})]
            chosen[name] = dice.choice(fitting[len(fitting) // 3 :] or [least[name]])
            factor *= costs[chosen[name]] / costs[least[name]]
        dimensions = self.example.dimensions
        return {k: n for k, n in chosen.items() if n != dimensions[k].size or k in self._base}

    def _is_small(self, sizes: Trial) -> bool:
        shapes = self.example.shapes(sizes)
        return all(math.prod(shapes[name]) <= _MIXED_ELEMENTS for name in self.call.arguments)

    def _long(self) -> Iterator[Trial]:
        """For each dimension its longest affordable size, beside the least of the others."""
        least = {name: min(costs) for name, costs in self._costs.items()}
        for name, costs in self._costs.items():
            fitting = [n for n in costs if costs[n] <= _COSTLY / 2 and n <= 2 * _USUAL_REACH]
            yield {**least, name: max(fitting, default=least[name])}

    def _dtypes(self) -> Iterator[Trial]:
        for dtype in FLOATS[FLOATS.index(self.example.dtype) + 1 :] if self.example.dtype else ():
            yield {"dtype": dtype}
            if self.passes({**self._base, "dtype": dtype}):
                # A 16-bit accumulator shows in a long sum, and float16 overflows in a square.
                yield from ({"dtype": dtype, **sizes} for sizes in self._long())
                large = {f"{name}.values": "large" for name in self._named(ValueKind.NOISE)[:1]}
                yield {"dtype": dtype, **(large if "values" in self._base else {})}

    def _configs(self) -> Iterator[Trial]:
        count = max(result.watch.config_count for result in self.results.values())
        dice = random.Random(self.seed)
        for config in range(1, count):
            self.passes({"config": config})  # the example may be larger than the base
            yield {"config": config}
            yield {"config": config, **self._mixed_sizes(dice)}

    def _layouts(self) -> Iterator[Trial]:
        if self.result({}).draws:  # which number an element gets depends on where it lies
            return
        dimensions = self.example.dimensions.items()
        for layout, (dims, _) in LAYOUTS.items():
            for name, tensor in list(self.call.arguments.items())[:_SINGLED_OUT]:
                if tensor.dim() >= dims and tensor.numel() > 1 and name not in self.fixed:
                    rows = (key for key, own in dimensions if (name, 0, len(tensor)) in own.axes)
                    more = dict.fromkeys(rows, 4) if layout == "distant" and len(tensor) < 3 else {}
                    yield {f"{name}.layout": layout, **more}


def _mixes(change: Trial) -> bool:
    """Whether a change is worth making together with others. The extreme ones are not."""
    is_extreme = "distant" in change.values() or any(key.endswith(".values") for key in change)
    return len(change) == 1 and not is_extreme


def _predicted(costs: dict[int, float], size: int) -> float:
    """The cost at a larger size. What exceeds the least grows by a power, from 1 to 3."""
    first, last = min(costs), max(costs)
    extra = {n: cost - costs[first] for n, cost in costs.items() if cost > costs[first]}
    if last not in extra:
        return costs[last]
    before = max((n for n in extra if 4 * first <= n <= last / 2), default=0)
    power = math.log(extra[last] / extra[before], last / before) if before else 1
    return costs[first] + extra[last] * math.pow(size / last, min(max(power, 1), 3))
