"""Fills in the numeric columns of a row of the table."""

from __future__ import annotations

import dataclasses

from torch import Tensor

from ...report.records import NodeRecord
from ...verdict.metrics import greatest_error, psnr_db, relative_error


def measured(
    row: NodeRecord, actual: Tensor, eager: Tensor, wider: Tensor | None = None
) -> NodeRecord:
    """The row with its shape, dtype and errors. Tensors of different shapes give no errors."""
    row = dataclasses.replace(
        row, shape=list(actual.shape), dtype=str(actual.dtype).removeprefix("torch.")
    )
    if actual.shape != eager.shape or actual.is_complex() != eager.is_complex():
        return row
    eager = eager.to(actual.device)
    return dataclasses.replace(
        row,
        psnr_db=psnr_db(actual, eager),
        max_error=greatest_error(actual, eager),
        wide_psnr_db=None if wider is None else psnr_db(actual, wider.to(actual.device)),
        wide_error=None if wider is None else relative_error(actual, wider.to(actual.device)),
    )
