"""From the values that a file gives to class numbers and their names. Nothing is merged by a guess."""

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

from disentangled_io.base import UserError, listing
from disentangled_io.images import IMAGE_SUFFIXES
from disentangled_io.reader import Reader

Column = tuple[np.ndarray, list[str] | None]  # a factor, and the names of its values unless it is a measurement

# An exponent follows one digit or a fraction, as programs write it. So Yale B's +000E+20 is a name.
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+|(\d|\d+[.,]\d+)[eE][-+]?\d{1,3})")
_ERROR = r"#N/[ADB]|#NV|#\S+[!?]|Err:\d{3}"  # what spreadsheets write, in several languages
_UNKNOWN = re.compile(rf"NA|na|NaN|nan|NAN|<NA>|NULL|null|(?i:#?n/a)|{_ERROR}")
PERSON = re.compile(r"(id[\W_]*)?(patient|subject)s?[\W_]*(id|no|nr|number)?\W*", re.IGNORECASE)  # as a heading
_EXACT = "or pass --exact-labels to read every label as it is written"


@dataclass
class Labels:
    """What class folders, a table or an array say of some images. The fields are those of `Split` and `Data`."""

    factors: dict[str, np.ndarray] = field(default_factory=dict)
    values: dict[str, list[str]] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    spare: list[str] = field(default_factory=list)

    def add(self, name: str, column: Column) -> None:
        self.factors[name], values = column
        if values is not None:
            self.values[name] = values


def number_values(columns: Mapping[str, np.ndarray]) -> Labels:
    """For factors that are known to be classes: each one's values, numbered from 0."""
    labels = Labels()
    for name, column in columns.items():
        distinct, codes = np.unique(column, return_inverse=True)
        labels.add(name, (codes.astype(np.int64), [str(value) for value in distinct]))
    return labels


def read_column(cells: np.ndarray, name: str, where: str, reader: Reader, decimal_mark: str = ".") -> Column:
    """The factor `name`, from text or numbers. What is unknown becomes −1 in classes, and NaN in a measurement."""
    distinct, rows, counts = np.unique(cells, return_inverse=True, return_counts=True)
    spellings = [_spell(value, where) for value in distinct]
    count = {cell: int(times) for cell, times in zip(spellings, counts, strict=True) if cell}
    given = [cell for cell in count if not _UNKNOWN.fullmatch(cell)]
    exact, is_class = reader.exact_labels, name == "class"
    is_predicted = is_class or name.lower() == (reader.label or "").lower()
    if is_predicted and not exact:
        _refuse_lists(given, where)

    numbers: dict[str, Decimal] = {}
    if all(map(NUMBER.fullmatch, given)) and not (exact and is_class):
        numbers = _read_numbers(given, where, decimal_mark)
    if _is_measurement(set(numbers.values()), [count[cell] for cell in numbers], is_predicted):
        if is_class:
            raise UserError(f"{where} should be classes, but is continuous. Put the class first, or head it `class`.")
        return np.array([float(numbers.get(cell, math.nan)) for cell in spellings])[rows], None

    names = list(count) if exact else given
    if not exact:
        _refuse_doubts({cell: count[cell] for cell in given}, where, is_class)
        _refuse_lookalikes(given, where)
        if unknown := sorted(set(count) - set(given)):
            reader.notes.add(f"{listing(unknown)} means unknown in {where}.")
    if is_class and _minus_1_is_unlabelled(set(numbers.values()), where, reader):
        names = [cell for cell in names if cell != "-1" and numbers.get(cell) != -1]
    names.sort(key=lambda cell: (numbers.get(cell, math.inf), cell))
    code = {cell: number for number, cell in enumerate(names)}
    return np.array([code.get(cell, -1) for cell in spellings], np.int64)[rows], names


def too_varied_for_classes(distinct: int, rows: int) -> bool:
    return distinct > min(100, rows // 2)


def _is_measurement(numbers: set[Decimal], counts: Sequence[int], is_predicted: bool) -> bool:
    """Whole numbers are one only if they have over 100 values, most of which have under 10 rows."""
    if any(number != number.to_integral_value() for number in numbers):
        return too_varied_for_classes(len(numbers), sum(counts))
    return len(numbers) > 100 and bool(np.median(counts) < 10) and not is_predicted


def _spell(value: Any, where: str) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, np.floating) and np.isinf(value):
        raise UserError(f"{where} holds infinite values. Remove those rows.")
    return str(int(value)) if isinstance(value, np.floating) and value.is_integer() else str(value)


def _read_numbers(cells: Sequence[str], where: str, decimal_mark: str) -> dict[str, Decimal]:
    """Each spelling's exact value. A float would merge long identifiers. `decimal_mark` is the likelier one."""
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


def _minus_1_is_unlabelled(classes: set[Decimal], where: str, reader: Reader) -> bool:
    """It is, unless the classes are signs or go lower."""
    if reader.minus_one_unlabelled or min(classes, default=0) != -1 or classes == {-1, 1}:
        return reader.minus_one_unlabelled
    if 0 in classes and classes <= {-1, 0, 1}:
        raise UserError(
            f"in {where}, -1 may be a class beside 0 and 1, or may mean unlabelled, which is ambiguous. "
            "Pass --exact-labels if it is a class, or --minus-one-unlabelled if it is not."
        )
    reader.notes.add(f"-1 means unlabelled in {where}. With --exact-labels it is a class.")
    return True


def _refuse_lists(cells: Sequence[str], where: str) -> None:
    """A cell whose parts are all values of the column holds several labels. "tench, Tinca tinca" is one.

    Names seldom have `|` or `;` in them, so what stands between those in two cells is a value too.
    """
    bare = {cell: re.sub(r"""[][(){}'"]""", "", cell).strip() for cell in cells}
    listed = Counter(part for text in bare.values() for part in _parts(text, "[|;]"))
    values = set(bare.values()) | {part for part, times in listed.items() if times > 1}
    for cell, text in bare.items():
        for separator in ("[|,;/+&]", r"\s"):
            if len(parts := _parts(text, separator)) > 1 and parts <= values:
                raise UserError(
                    f"{where} is multi-label: {cell!r} lists several labels, and we score one class for each image. "
                    f"Give each label a column of 0 and 1 and choose one with --label, {_EXACT}."
                )


def _parts(text: str, separator: str) -> set[str]:
    return {part.strip() for part in re.split(separator, text)} - {""}


def _refuse_doubts(count: Mapping[str, int], where: str, is_class: bool) -> None:
    numbers = [cell for cell in count if NUMBER.fullmatch(cell)]
    words, rows = sorted(set(count) - set(numbers)), sum(count.values())
    if words and sum(count[cell] for cell in numbers) > rows / 2 and too_varied_for_classes(len(numbers), rows):
        raise UserError(f"{where} holds numbers, but also {words[0]!r}. Write a number or nothing there, {_EXACT}.")
    if marks := [word for word in words if word == "?" or (word == "-" and "+" not in words)]:
        raise UserError(
            f"in {where}, {marks[0]!r} may be a value or may mean unknown. Leave such cells empty, {_EXACT}."
        )
    if is_class and words and all(word.lower().endswith(IMAGE_SUFFIXES) for word in words):
        raise UserError(f"{where} holds file names. Head the column of classes `class`.")
    if is_class and (rounded := [cell for cell in numbers if re.search(r"[eE]\+?(1[1-9]|[2-9]\d)$", cell)]):
        raise UserError(f"{rounded[0]} in {where} has been rounded, as spreadsheets do. Save the column as text.")


def _refuse_lookalikes(cells: Sequence[str], where: str) -> None:
    alike: dict[Any, list[str]] = defaultdict(list)
    for cell in cells:
        alike[likeness(cell)].append(cell)
    if pairs := [" and ".join(map(repr, same)) for same in alike.values() if len(same) > 1]:
        raise UserError(f"in {where}, {'; '.join(pairs[:3])} may be one label or two. Spell each one way, {_EXACT}.")


def likeness(label: str) -> Decimal | str:
    """What two spellings of one label would share. Signs, and marks before a digit, carry meaning."""
    if NUMBER.fullmatch(label):
        return Decimal(label.replace(",", "."))
    idle = r"(?<!\d)[\s_]|[\s_](?!\d)|(?<=[^\W\d])-(?=[^\W\d])|[^\w+#-](?!\d)"
    return re.sub(idle, "", unicodedata.normalize("NFKC", label).casefold()) or label
