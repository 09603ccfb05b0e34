"""The random numbers of Inductor's kernels, reproduced from the seed that the kernel read.

Every backend uses Philox-4x32-10 with the element's flat position as the counter. They differ in
the key, in which output word they take, and in how they turn it into a float. A *generator* is a
string naming one such convention, so that it can be written into a plan or a replay script.

Words are kept in int64 tensors, since torch has little arithmetic on uint32.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import verdict
from ..trace.record import ByPosition

CPP = "cpp"
TRITON = "triton"
TRITON_4X = "triton-4x"  # One Philox call serves four neighbours, in blocks of four or more.
TRITON_ALIGNED = "triton-aligned:"  # config.align_random_eager; the GPU's thread count follows.

# Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10

_WORD = 2**32 - 1
_SIGN = 2**31
# The largest float32 that maps 31 bits below 1.0; both backends use it.
_UNIT = (1 - 2**-24) * 2**-31
# Triton's Box-Muller transform keeps its logarithm's argument above this.
_TRITON_SMALLEST_UNIFORM = 1e-7

Words = tuple[Tensor, Tensor, Tensor, Tensor]

_CPP_CALL = re.compile(r"\b(normalized_rand|randn|randint64)_cpu\(")
_PLAIN_CALL = re.compile(r"\btl\.randn?\(")
_4X_CALL = re.compile(r"triton_helpers\.randn?4x\(\w+, \((\w+)\)\.to\(tl\.uint32\), (\w+)\)")
_ALIGNED_CALL = re.compile(r"rand_eager_kernel\(.*%\(\(\(\d+\)\*\((\d+)\)\)\)")


def generator_for(backend: str, kernel_source: str) -> str | None:
    """Name the generator that a kernel's source uses, or None if it is not one known here."""
    if backend == "cpp":
        return CPP if _CPP_CALL.search(kernel_source) else None
    return _triton_generator(kernel_source) if backend == "triton" else None


def needs_block(generator: str) -> bool:
    """Whether the numbers depend on the launch's XBLOCK."""
    return generator == TRITON_4X


def _triton_generator(source: str) -> str | None:
    plain = _PLAIN_CALL.search(source) is not None
    if re.search(r"\brandn?4x\(", source):
        return TRITON_4X if not plain and _groups_neighbours(source) else None
    if "rand_eager_kernel(" in source:
        aligned = _ALIGNED_CALL.search(source)
        return TRITON_ALIGNED + aligned[1] if aligned else None
    return TRITON if plain or "triton_helpers.randint64(" in source else None


def _groups_neighbours(source: str) -> bool:
    """`rand4x` numbers a block's lanes itself: by position only if the loop runs in that order."""
    calls = list(_4X_CALL.finditer(source))
    return len(calls) == len(re.findall(r"\brandn?4x\(", source)) and all(
        call[2] == "XBLOCK" and _is_loop_index(call[1], source[: call.start()]) for call in calls
    )


def _is_loop_index(name: str, source: str) -> bool:
    if name == "xindex":
        return True
    assignments = list(re.finditer(rf"^\s*{name} = (.*)$", source, re.MULTILINE))
    if not assignments:
        return False
    last = assignments[-1]
    copied = re.fullmatch(r"\(?(\w+)\)?(\.to\(tl\.u?int\d+\))?", last[1].strip())
    return copied is not None and _is_loop_index(copied[1], source[: last.start()])


def philox(key: tuple[Tensor, Tensor], counter: Words) -> Words:
    """Philox-4x32-10 of 32-bit words; the key's are 0-d and the counter's broadcast."""
    rounds = torch.arange(_ROUNDS, device=key[0].device)
    keys = [(word + rounds * step).unbind() for word, step in zip(key, _KEY_STEPS, strict=True)]
    c0, c1, c2, c3 = torch.broadcast_tensors(*counter)
    for k0, k1 in zip(*keys, strict=True):
        # A product wraps into the sign bit. Only words that are multiplied next need masking.
        p0, p1 = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0 = (p1 >> 32).bitwise_xor_(c1).bitwise_xor_(k0).bitwise_and_(_WORD)
        c2 = (p0 >> 32).bitwise_xor_(c3).bitwise_xor_(k1).bitwise_and_(_WORD)
        c1, c3 = p1, p0
    return c0, c1 & _WORD, c2, c3 & _WORD


def uniform(
    size: Sequence[int], seed: Tensor, generator: str, block: int | None, offset: int | Tensor = 0
) -> Tensor:
    """The kernel's float32 numbers in [0, 1), bit for bit."""

    def draw(position: Tensor, seed: Tensor) -> Tensor:
        if _is_4x(generator, block):
            return _to_unit(_lane(_words(seed, position // 4, generator), position % 4), generator)
        return _to_unit(_words(seed, position, generator)[0], generator)

    return _fill(size, torch.float32, draw, seed, offset)


def normal(
    size: Sequence[int], seed: Tensor, generator: str, block: int | None, offset: int = 0
) -> Tensor:
    """The kernel's normal numbers: an exact pair of uniforms through a rounded Box-Muller."""
    grouped = _is_4x(generator, block)

    def draw(member: int, position: Tensor, seed: Tensor) -> Tensor:
        words = _words(seed, position // 4 if grouped else position, generator)
        word = _lane(words, (position & 2) + member) if grouped else words[member]
        return 1 - _to_unit(word, generator) if generator == CPP else _to_unit(word, generator)

    u1, u2 = (_fill(size, torch.float32, functools.partial(draw, m), seed, offset) for m in (0, 1))
    if generator == CPP:  # It takes the logarithm in float32 and the rest in float64.
        radius = (-2 * u1.log().double()).sqrt()
        return (radius * (math.tau * u2.double()).cos()).to(u1.dtype)
    radius = (-2 * u1.clamp(min=_TRITON_SMALLEST_UNIFORM).log()).sqrt()
    angle = math.tau * u2
    if not grouped:
        return radius * angle.cos()
    odd = _fill(size, torch.bool, lambda position, _: position % 2 == 1, seed, offset)
    return radius * torch.where(odd, angle.sin(), angle.cos())


def aligned_uniform(size: Sequence[int], state: Tensor, generator: str, width: int) -> Tensor:
    """The numbers of eager CUDA dropout, whose threads each draw `width` values a round.

    `state` holds the seed and the first counter.
    """
    per_round = width * int(generator.removeprefix(TRITON_ALIGNED))

    def draw(position: Tensor, state: Tensor) -> Tensor:
        count = state[1] + position // per_round * (width // 4) + position % width // 4
        thread = position % per_round // width
        words = philox(_halves(state[0]), (*_halves(count), *_halves(thread)))
        return 1 - (_lane(words, position % 4).float() * 2**-32 + 2**-33)

    return _fill(size, torch.float32, draw, state, 0)


def integers(
    low: int, high: int, size: Sequence[int], seed: Tensor, generator: str, offset: int = 0
) -> Tensor:
    """The kernel's int64 numbers in [low, high)."""

    def draw(position: Tensor, seed: Tensor) -> Tensor:
        first, second, _, _ = _words(seed, position, generator)
        return _unsigned_remainder(first | (second << 32), high - low) + low

    return _fill(size, torch.int64, draw, seed, offset)


def _fill(
    size: Sequence[int],
    dtype: torch.dtype,
    draw: Callable[[Tensor, Tensor], Tensor],
    seed: Tensor,
    offset: int | Tensor,
) -> Tensor:
    """`draw(position, seed)` at each flat position. The verdict takes it as one exact step."""

    def at(position: Tensor, seed: Tensor, offset: int | Tensor) -> Tensor:
        return draw((position + offset) & _WORD, seed)

    return verdict.draw(ByPosition(at, tuple(size), dtype, seed.device), seed, offset)


def _is_4x(generator: str, block: int | None) -> bool:
    return generator == TRITON_4X and (block is None or block % 4 == 0)


def _halves(value: Tensor) -> tuple[Tensor, Tensor]:
    return value & _WORD, (value >> 32) & _WORD


def _words(seed: Tensor, counter: Tensor, generator: str) -> Words:
    if generator not in (CPP, TRITON, TRITON_4X) and not generator.startswith(TRITON_ALIGNED):
        raise ValueError(f"unknown random generator {generator!r}")
    low, high = _halves(seed.reshape(()).long())
    zero = torch.zeros_like(low)
    # The C++ helpers take the seed as a uint32_t.
    return philox((low, zero if generator == CPP else high), (counter, zero, zero, zero))


def _lane(words: Words, lane: Tensor) -> Tensor:
    return torch.stack(words, -1).gather(-1, lane[..., None]).squeeze(-1)


def _to_unit(word: Tensor, generator: str) -> Tensor:
    """C++ drops the sign bit; Triton complements the words that have it."""
    if generator == CPP:
        return (word & (_SIGN - 1)).float() * _UNIT
    return torch.where(word >= _SIGN, _WORD - word, word).float() * _UNIT


def _unsigned_remainder(value: Tensor, modulus: int) -> Tensor:
    """`value % modulus`, reading the int64 `value` and the result as unsigned."""
    if modulus >= 2**63:
        wrapped = modulus - 2**64
        return torch.where((value < 0) & (value >= wrapped), value - wrapped, value)
    # A negative value stands for value + 2**64. Subtracting the complement cannot overflow.
    shift = torch.where(value < 0, modulus - 2**64 % modulus, 0)
    return (value.remainder(modulus) - shift).remainder(modulus)
