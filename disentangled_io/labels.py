"""From the values that a file gives to class numbers and their names."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np

from disentangled_io.base import Notes, UserError, listing
from disentangled_io.images import IMAGE_SUFFIXES

_Column = tuple[np.ndarray, list[str] | None]  # a factor, and the names of its values unless it is continuous


@dataclass
class Labels:
    """What class folders or a table say of some images. The fields are those of `Split` and `Data`."""

    factors: dict[str, np.ndarray]
    values: dict[str, list[str]]
    aliases: dict[str, str] = field(default_factory=dict)
    spare: list[str] = field(default_factory=list)


# ---- Arrays ----------------------------------------------------------------------------------------------------------


def encode_factors(columns: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict[str, list[str]]]:
    """Renumber each discrete column 0, 1, ..., and return the names of its values. Continuous columns stay floats."""
    factors, values = {}, {}
    for name, column in columns.items():
        column = decode_bytes(column)
        if column.dtype.kind == "f" and not np.isfinite(column).all():
            raise UserError(f"the factor `{name}` holds NaN or infinite values. Remove those rows.")
        if column.dtype.kind == "f" and (column == column.round()).all() and (np.abs(column) < 1e15).all():
            column = column.astype(np.int64)
        distinct, codes = np.unique(column, return_inverse=True)
        if column.dtype.kind == "f" and _too_varied_for_classes(len(distinct), len(column)):
            factors[name] = column.astype(np.float64)
        else:
            factors[name], values[name] = codes.astype(np.int64), [str(value) for value in distinct]
    return factors, values


def encode_known(column: np.ndarray, known: np.ndarray) -> _Column:
    """`encode_factors` for one column, with −1 or NaN in the rows that are not `known`."""
    factors, values = encode_factors({"class": column[known]})
    factor = np.full(len(column), -1 if values else math.nan)
    factor[known] = factors["class"]
    return factor, values.get("class")


def encode_class(column: np.ndarray, known: np.ndarray, where: str) -> tuple[np.ndarray, list[str]]:
    """Class numbers and names."""
    if column.dtype.kind in "if" and _minus_1_is_unlabelled(set(np.unique(column[known]))):
        known = known & (column != -1)
    codes, names = encode_known(column, known)
    if names is None:
        raise UserError(f"{where} should be classes, but are continuous, which is ambiguous. Make them another factor.")
    return codes, names


def decode_bytes(array: np.ndarray) -> np.ndarray:
    return np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array


def _too_varied_for_classes(distinct: int, rows: int) -> bool:
    return distinct > min(100, rows // 2)


def _minus_1_is_unlabelled(labels: set[Any]) -> bool:
    """It is, unless the labels are signs or go lower."""
    return min(labels, default=0) == -1 and labels != {-1, 1}


# ---- Text ------------------------------------------------------------------------------------------------------------

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,3})?")
_EXACT = "--exact-labels reads labels as they are written"


def read_column(
    cells: Sequence[str], where: str, notes: Notes, is_class: bool, exact: bool, decimal_mark: str = "."
) -> _Column:
    """A column of a table. An empty cell is unknown. `decimal_mark` is the one that its delimiter suggests."""
    filled = [cell for cell in cells if cell]
    spellings = [cell for cell, _ in Counter(filled).most_common()]
    meaning: dict[str, Any] = {cell: cell for cell in spellings}
    if all(map(NUMBER.fullmatch, spellings)) and not (exact and is_class):
        numbers = _read_numbers(spellings, where, decimal_mark)
        whole = all(number == number.to_integral_value() for number in numbers.values())
        if not whole and _too_varied_for_classes(len(set(numbers.values())), len(filled)):
            if is_class:
                raise UserError(
                    f"{where} should be classes, but is continuous. Put the class first, or head it `class`."
                )
            return np.array([float(numbers[cell]) if cell else math.nan for cell in cells]), None
        if not exact:
            meaning = _without_minus_1(numbers, where, notes) if is_class else numbers
    elif not exact:
        _check_words(filled, where, notes, is_class)
        meaning = {cell: cell.casefold() for cell in spellings}

    written: dict[Any, list[str]] = defaultdict(list)  # each value's spellings, the commonest first
    for cell, value in meaning.items():
        written[value].append(cell)
    if merged := [" = ".join(same) for same in written.values() if len(same) > 1]:
        notes.add(f"These spellings count as one value in {where}: {listing(merged)}. {_EXACT}.")
    values = sorted(written)
    names = [_plain_number(value) if isinstance(value, Decimal) else written[value][0] for value in values]
    _remark_on_slips(names, where, notes)
    code = {cell: number for number, value in enumerate(values) for cell in written[value]}
    return np.array([code.get(cell, -1) for cell in cells], np.int64), names


def _read_numbers(cells: Sequence[str], where: str, decimal_mark: str) -> dict[str, Decimal]:
    """Each spelling's exact value. A float would merge long identifiers."""
    for mark, other in (",.", ".,"):
        marked = [cell for cell in cells if mark in cell]
        thousands = all(re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}", cell) for cell in marked)
        doubtful = mark == "," or decimal_mark == ","
        if marked and doubtful and (thousands or any(other in cell for cell in cells)):
            raise UserError(
                f"in {where}, the `{mark}` of {marked[0]} may mark decimals or thousands. "
                "Write numbers with a decimal point and no other mark, in a table with commas."
            )
    return {cell: Decimal(cell.replace(",", ".")) for cell in cells}


def _without_minus_1(numbers: dict[str, Decimal], where: str, notes: Notes) -> dict[str, Decimal]:
    """Class labels, less any that mean "unlabelled". One that a spreadsheet has rounded is refused."""
    if rounded := [cell for cell, number in numbers.items() if "E+" in str(number) and abs(number) >= 10**11]:
        raise UserError(f"{rounded[0]} in {where} has been rounded, as spreadsheets do. Save the column as text.")
    if not _minus_1_is_unlabelled(set(numbers.values())):
        return numbers
    notes.add(f"-1 means unlabelled in {where}. {_EXACT}.")
    return {cell: number for cell, number in numbers.items() if number != -1}


def _plain_number(number: Decimal) -> str:
    text = format(number, "f")
    return text.rstrip("0").rstrip(".") if "." in text else text


def _check_words(cells: Sequence[str], where: str, notes: Notes, is_class: bool) -> None:
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    words = sorted(set(cells) - set(numbers))
    if len(numbers) > len(cells) / 2 and _too_varied_for_classes(len(set(numbers)), len(cells)):
        raise UserError(f"{where} holds numbers, but also {words[0]!r}. Write it as a number, or leave the cell empty.")
    if is_class and all(word.lower().endswith(IMAGE_SUFFIXES) for word in words):
        raise UserError(f"{where} holds file names. They belong in the first column, with the class next.")
    if blanks := [word for word in words if word.lower() in ("na", "n/a", "#n/a", "nan", "null", "?", "-")]:
        notes.add(f"{blanks[0]!r} counts as a value in {where}. If it means unknown, leave those cells empty.")


def _remark_on_slips(names: Sequence[str], where: str, notes: Notes) -> None:
    """Signs, and marks before a digit, carry meaning: E+20 is not E-20, nor 1.5 15."""
    idle = re.compile(r"[\s_]|(?<=[^\W\d])-(?=[^\W\d])|[^\w+-](?!\d)")
    letters = [idle.sub("", unicodedata.normalize("NFKC", name)) for name in names]
    uses = Counter(letters)
    if alike := [name for name, own in zip(names, letters, strict=True) if uses[own] > 1]:
        notes.add(f"These differ only in marks or spaces, yet are separate values in {where}: {listing(alike)}.")
