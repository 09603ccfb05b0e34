"""The random numbers of a compiled pass, and which of eager's draws gets which of them."""

from __future__ import annotations

import functools
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..trace import draws
from ..trace.graph_trace import Effect, Form
from ..trace.tape import round_scalar


@dataclass(eq=False)
class LoggedDraw:
    """Random numbers of the call. Those of a generated kernel are computed again when needed."""

    kind: str
    shape: tuple[int, ...]  # a generated kernel has its dimensions in the order of the memory
    compute: Callable[[], Tensor]
    is_backward: bool
    origin: str = ""  # as `draws.origin_key` gives it; empty if a pass has lost it
    index: int | None = None  # of its seed; None for a library call
    scalars: dict[str, Any] = field(default_factory=dict)
    seed: tuple[int, ...] = ()  # that a generated kernel read
    # Whether a mask keeps the elements whose numbers are low, as `bernoulli` does, and not those
    # whose numbers are high, as dropout does.
    keeps_low: bool = False
    literals: tuple[float, ...] = ()  # the floats in the kernel's source
    threshold: tuple[float, torch.dtype] | None = None  # that eager compares the numbers with
    # Of a library call: its tensor parameters, and its name if `compute` gives its result in place
    # of numbers.
    operands: Sequence[Tensor] = ()
    formula: str = ""

    def numbers(self) -> Tensor:
        """Numbers next to a 16-bit threshold are moved away from it, to the kernel's side.

        A kernel may round the threshold or the numbers, or neither. No mask then depends on that.
        """
        numbers = self.compute()
        if self.threshold is None or self.threshold[1].itemsize > 2 or self.keeps_low:
            return numbers
        exact, dtype = self.threshold
        rounded, margin = round_scalar(exact, dtype), exact * torch.finfo(dtype).eps * 1.5
        is_kept = numbers > (rounded if rounded in self.literals else exact)
        return torch.where(
            is_kept, numbers.clamp(min=exact + margin), numbers.clamp(max=exact - margin)
        )

    def results_for(self, effect: Effect, forms: Mapping[str, Form]) -> list[Tensor]:
        """The values of the effect's results, which `draws.Drawer` describes."""
        own = [forms[name] for name in effect.results]
        if self.formula:
            numbers, result, flag = own
            drawn = result.holding(self.compute().to(result.dtype))
            return [numbers.empty().fill_(0.5), drawn, flag.empty().fill_(True)]
        values = self.numbers()
        if self.keeps_low and "threshold" in effect.scalars:
            values = values < 1 - effect.scalars["threshold"]
        values = self._laid_out(values.to(own[0].dtype), own[0], effect)
        return [values, *(form.empty().zero_() for form in own[1:])]

    def _laid_out(self, numbers: Tensor, form: Form, effect: Effect) -> Tensor:
        if self.index is None:
            return form.holding(numbers)
        sizes, wanted = [size for size in self.shape if size != 1], in_memory_order(form)
        # `normal_` lays out its numbers only after it has drawn them, so their sizes tell nothing.
        if sizes == wanted or sorted(sizes) != sorted(wanted) or effect.formula == "normal":
            return numbers.contiguous().as_strided(form.shape, form.stride)
        # The compiler has traced this tensor with other strides than eager gives it.
        order = []
        for size in (size for size in form.shape if size != 1):
            order.append(sizes.index(size))
            sizes[order[-1]] = -1
        return form.holding(numbers.squeeze().permute(order))


class DrawLog:
    """Collects the draws of one pass, and numbers those of generated kernels by their seeds."""

    def __init__(self) -> None:
        self.draws: list[LoggedDraw] = []
        self.may_lack_some = False  # whether some launch of the pass could draw unseen
        self._seeds: dict[tuple[int, ...], int] = {}
        self._used: set[tuple[int, ...]] = set()  # the seeds that some kernel has read

    @property
    def has_holes(self) -> bool:
        """Whether a kernel that has not run yet has an earlier seed than one that has."""
        is_used = [seed in self._used for seed in self._seeds]
        return is_used != sorted(is_used, reverse=True)

    def follow(self, forward: Iterable[LoggedDraw]) -> None:
        """A backward that computes one of the forward's draws again makes no new draw."""
        self._used.update(draw.seed for draw in forward)

    def add_seeds(self, seeds: Tensor) -> None:
        """Inductor makes all of a graph's seeds at once, in the order of its draws."""
        for seed in seeds.flatten().tolist():
            self._seeds.setdefault((seed,), len(self._seeds))

    def add_generated(self, draw: LoggedDraw) -> None:
        draw.index = self._seeds.setdefault(draw.seed, len(self._seeds))
        if draw.seed not in self._used:
            self._used.add(draw.seed)
            self.draws.append(draw)

    def add_library(self, draw: draws.Draw, result: Tensor, origin: str, is_backward: bool) -> None:
        """`result` is the last that the call gave, which for a dropout is the mask."""
        if draw.scalars.get("low") == torch.iinfo(torch.int64).min:  # Inductor's seeds
            return
        # A mask is kept as the numbers that would have given it.
        is_mask = draw.name in draws.MASKS
        kept = result == 0 if is_mask else result.clone()
        compute = kept.float if is_mask else lambda: kept
        logged = LoggedDraw(draw.kind, tuple(kept.shape), compute, is_backward, origin)
        logged.scalars, logged.keeps_low = draw.scalars, is_mask
        logged.operands = list(draw.tensors.values())
        logged.formula = draw.name if draw.has_formula else ""
        self.draws.append(logged)


class DrawPairing:
    """Finds the logged draw for each draw of a trace.

    Two draws can be partners only if they have the same kind, size and direction. Among such, those
    with the same origin form a group, and those whose origin the other side lacks form one more.
    A group is paired in order, and not at all unless it is equally long on both sides.
    """

    def __init__(self, log: DrawLog, effects: Iterable[Effect], forms: Mapping[str, Form]) -> None:
        self._log, self._forms = log, forms
        self._effects = distinct_draws(effects)
        self._state: Hashable = None
        self._pairs: dict[int | None, LoggedDraw] = {}

    @property
    def explains_the_log(self) -> bool:
        """Whether every number that the finished pass drew is served to some draw of the trace."""
        return not self._log.may_lack_some and len(self.pairs(is_final=True)) == len(
            self._log.draws
        )

    def pairs(self, *, is_final: bool) -> Mapping[int | None, LoggedDraw]:
        """By the effect's seed. Until the pass `is_final`, a group is paired as far as it goes."""
        if self._state != (state := (len(self._log.draws), is_final)):
            self._state, self._pairs = state, {}
            for own, logged in self._groups():
                if len(own) == len(logged) or (len(own) > len(logged) and not is_final):
                    self._pair(own, logged)
        return self._pairs

    def _pair(self, own: Sequence[Effect], logged: Sequence[LoggedDraw]) -> None:
        for effect, draw in zip(own, logged, strict=False):
            if draw.formula in ("", effect.formula):
                self._pairs[effect.seed] = draw
                if "threshold" in effect.scalars:
                    draw.threshold = effect.scalars["threshold"], effect.scalars["dtype"]

    def _groups(self) -> Iterable[tuple[list[Effect], list[LoggedDraw]]]:
        logged = sorted(self._log.draws, key=lambda d: math.inf if d.index is None else d.index)
        theirs = [((d.kind, math.prod(d.shape), d.is_backward), d.origin) for d in logged]
        ours = [(self._family(effect), origin_of(effect)) for effect in self._effects]
        shared = set(ours) & set(theirs)
        groups: defaultdict[Hashable, Any] = defaultdict(lambda: ([], []))
        for key, effect in zip(ours, self._effects, strict=True):
            groups[key if key in shared else (key[0], "")][0].append(effect)
        for key, draw in zip(theirs, logged, strict=True):
            groups[key if key in shared else (key[0], "")][1].append(draw)
        return groups.values()

    def _family(self, effect: Effect) -> Hashable:
        return effect.name, math.prod(self._forms[effect.results[0]].shape), effect.origin.backward


def distinct_draws(effects: Iterable[Effect]) -> list[Effect]:
    """The first draw of each seed, in the order of the seeds. A backward may repeat a draw."""
    first: dict[Any, Effect] = {}
    for effect in effects:
        if effect.name in draws.KINDS:
            first.setdefault(effect.seed, effect)
    return [first[seed] for seed in sorted(first)]


def origin_of(effect: Effect) -> str:
    return draws.origin_key(effect.origin.node, effect.origin.source)


def made_up(effect: Effect, form: Form, salt: str) -> LoggedDraw:
    """Numbers for a draw that no kernel has made. They go by its seed and the `salt` alone."""
    bounds = effect.scalars.get("low", 0), effect.scalars.get("high", 1)
    seed = zlib.crc32(f"{salt} {effect.seed}".encode())
    compute = functools.partial(made_up_numbers, effect.name, form, seed, *bounds)
    place = effect.origin.backward, origin_of(effect), effect.seed
    return LoggedDraw(effect.name, tuple(in_memory_order(form)), compute, *place, effect.scalars)


def made_up_numbers(kind: str, form: Form, seed: int, low: int, high: int) -> Tensor:
    generator, shape = torch.Generator().manual_seed(seed), in_memory_order(form)
    if not form.dtype.is_floating_point:
        numbers = torch.randint(low, high, shape, generator=generator, device="cpu")
    else:
        draw = torch.rand if kind == draws.UNIFORM else torch.randn
        numbers = draw(shape, generator=generator, dtype=torch.float32, device="cpu")
    return numbers.to(form.device, form.dtype)


def in_memory_order(form: Form) -> list[int]:
    """The sizes other than 1, from the largest stride to the smallest."""
    ranked = sorted(zip(form.stride, form.shape, strict=True), reverse=True)
    return [size for _, size in ranked if size != 1]
