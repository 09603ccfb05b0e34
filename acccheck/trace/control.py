"""Control flow as plain Python. torch's own eager versions trace, or refuse a dispatch mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .ops import leaves

Body = Callable[..., Any]


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(condition: Body, body: Body, carried: Sequence[Any], fixed: Sequence[Any]) -> Any:
    # The op never returns its inputs, even after no iteration.
    carried = [value.clone() if isinstance(value, torch.Tensor) else value for value in carried]
    while leaves(condition(*carried, *fixed))[0]:
        carried = body(*carried, *fixed)
    return tuple(carried)


def _while_loop_stacked(
    condition: Body, body: Body, carried: Sequence[Any], fixed: Sequence[Any]
) -> Any:
    history = []
    while leaves(condition(*carried, *fixed))[0]:
        carried = body(*carried, *fixed)
        history.append(carried)
    return _stacked(history or [carried])


def _scan(body: Body, carry: Sequence[Any], xs: Sequence[Any], fixed: Sequence[Any]) -> Any:
    rows = []
    for index in range(len(xs[0])):
        results = leaves(body(*carry, *(x[index] for x in xs), *fixed))
        carry, row = results[: len(carry)], results[len(carry) :]
        rows.append(row)
    return (*carry, *_stacked(rows))


def _stacked(rows: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    return tuple(
        None if column[0] is None else torch.stack([torch.as_tensor(value) for value in column])
        for column in zip(*rows, strict=True)
    )


def _call(body: Body, *operands: Any) -> Any:
    return body(*operands)


# By the name of the higher-order op.
CONTROL: dict[str, Body] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "while_loop_stack_output": _while_loop_stacked,
    "scan": _scan,
    "map_impl": lambda body, xs, fixed: _scan(body, (), xs, fixed),
    "invoke_subgraph": lambda body, _, *operands: body(*operands),
    "invoke_quant": _call,
    "invoke_quant_packed": _call,
    "tag_activation_checkpoint": _call,
    "wrap_activation_checkpoint": _call,
}
