"""From the values that a file gives to class numbers and their names."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from disentangled_io.base import UserError


def encode_factors(columns: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict[str, list[str]]]:
    """Renumber each discrete column 0, 1, ..., and return the names of its values. Continuous columns stay floats."""
    factors, values = {}, {}
    for name, column in columns.items():
        column = _decode_bytes(column)
        if column.dtype.kind == "f" and not np.isfinite(column).all():
            raise UserError(f"the factor `{name}` holds NaN or infinite values. Remove those rows.")
        if column.dtype.kind == "f" and (column == column.round()).all() and (np.abs(column) < 1e15).all():
            column = column.astype(np.int64)
        distinct, codes = np.unique(column, return_inverse=True)
        if column.dtype.kind == "f" and len(distinct) > min(100, len(column) // 2):
            factors[name] = column.astype(np.float64)
        else:
            factors[name], values[name] = codes.astype(np.int64), [str(value) for value in distinct]
    return factors, values


def _encode_known(column: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, list[str] | None]:
    """`encode_factors` for one column, with −1 or NaN in the rows that are not `known`."""
    factors, values = encode_factors({"class": column[known]})
    factor = np.full(len(column), -1 if values else math.nan)
    factor[known] = factors["class"]
    return factor, values.get("class")


def _encode_class(column: np.ndarray, known: np.ndarray, where: str) -> tuple[np.ndarray, list[str]]:
    """Class numbers and names. A label of −1 means unlabelled, unless the labels are signs or go lower."""
    if column.dtype.kind in "if":
        labels = set(np.unique(column[known]))
        if min(labels, default=0) == -1 and labels != {-1, 1}:
            known = known & (column != -1)
    codes, names = _encode_known(column, known)
    if names is None:
        raise UserError(f"{where} should be classes, but are continuous, which is ambiguous. Make them another factor.")
    return codes, names


def _decode_bytes(array: np.ndarray) -> np.ndarray:
    return np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
