"""The type of a CSV column, from all of its cells. What could mean two things is refused."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import pyarrow as pa

from tfos_app.errors import SpecError


class Form(Enum):
    MISSING = auto()
    CODE = auto()
    """Digits that a number would not keep: 007, or more than int64 holds."""
    INTEGER = auto()
    POINT_OR_THOUSANDS = auto()
    COMMA_OR_THOUSANDS = auto()
    POINT = auto()
    COMMA = auto()
    DRESSED = auto()
    """With groups of thousands, a currency or a percent sign."""
    BOOLEAN = auto()
    WORDS = auto()


_EXPONENT = r"(?:[eE][+-]?\d+)?"
_FORMS = {
    Form.MISSING: r"|(?i:#?n/?a|nan|null|none|\\N)|[-?]",
    Form.CODE: r"0\d+|[+-]?\d{20,}",
    Form.INTEGER: r"[+-]?\d+",
    Form.POINT_OR_THOUSANDS: r"[+-]?[1-9]\d{0,2}\.\d{3}",
    Form.COMMA_OR_THOUSANDS: r"[+-]?[1-9]\d{0,2},\d{3}",
    Form.POINT: rf"[+-]?(?:(?:\d+\.?\d*|\.\d+){_EXPONENT}|(?i:inf(?:inity)?))",
    Form.COMMA: rf"[+-]?\d+,\d+{_EXPONENT}",
    Form.DRESSED: r"[-+(\u2212']{0,2}[$€£¥]? ?-?\d+(?:[.,' \xa0\u202f]\d{3})*(?:[.,]\d+)?"
    r"[ \xa0]?[$€£¥%)-]{0,2}",
    Form.BOOLEAN: r"(?i:true|false)",
}
_ANY_FORM = re.compile("|".join(f"(?P<{f.name}>{text})" for f, text in _FORMS.items()), re.ASCII)
_NOT_NUMBERS = (Form.MISSING, Form.BOOLEAN, Form.WORDS)
_POINTS = (Form.POINT, Form.POINT_OR_THOUSANDS)
_COMMAS = (Form.COMMA, Form.COMMA_OR_THOUSANDS)
_EXACT_IN_FLOAT32 = 2**24
_WHOLE = re.compile(r"[+-]?\d{1,18}(\.0*)?")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([,' \xa0\u202f]\d{3})+(\.\d+)?", re.ASCII),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([.' \xa0\u202f]\d{3})+(,\d+)?", re.ASCII),
}


def form_of(cell: str) -> Form:
    found = _ANY_FORM.fullmatch(cell)
    form = Form[found.lastgroup] if found and found.lastgroup else Form.WORDS
    is_huge = form is Form.INTEGER and len(cell) > 18 and not -(2**63) <= int(cell) < 2**63
    return Form.CODE if is_huge else form


def is_number(cell: str) -> bool:
    return form_of(cell) not in _NOT_NUMBERS


@dataclass(frozen=True)
class CellType:
    arrow_type: pa.DataType
    parse: Callable[[str], Any]

    def array(self, cells: Sequence[str]) -> pa.Array:
        values = {cell: self.parse(cell) for cell in set(cells)}
        return pa.array(map(values.__getitem__, cells), self.arrow_type, size=len(cells))


TEXT = CellType(pa.string(), lambda cell: cell or None)


class ColumnSurvey:
    """`decimal` is the mark that the user named. The other then separates thousands."""

    def __init__(self, name: str, decimal: str | None) -> None:
        self._name, self._decimal = name, decimal
        self._counts = Counter[Form]()
        self._examples: dict[Form, str] = {}
        self.is_empty = True
        self.is_large = False
        """Whether a value is past where 32-bit floats can count."""
        self._is_whole = True

    def add(self, cells: Sequence[str], place_of: Callable[[int], str]) -> None:
        self.is_empty = self.is_empty and not any(cells)
        for cell, count in Counter(cells).items():
            form = form_of(self._ungrouped(cell))
            self._counts[form] += count
            if form is Form.INTEGER or form in _POINTS:
                self._note_size(self._ungrouped(cell))
            if form not in self._examples:
                self._examples[form] = f"{cell!r} ({place_of(cells.index(cell))})"

    @property
    def has_decimal_commas(self) -> bool:
        return self._is_numeric and self._has(Form.COMMA)

    def cell_type(self, points_may_group: bool) -> CellType:
        if not self._is_numeric:
            is_boolean = self._counts.keys() - {Form.MISSING} == {Form.BOOLEAN}
            return (
                self._typed(pa.bool_(), lambda cell: cell.lower() == "true") if is_boolean else TEXT
            )
        if words := self._example(Form.WORDS, Form.BOOLEAN):
            raise self._refusal(f"holds numbers, and also {words}. Correct that cell")
        if dressed := self._example(Form.DRESSED):
            raise self._refusal(
                f"holds {dressed}. Save it as plain numbers, or give --decimal '.' or ',' "
                "if it only has groups of thousands"
            )
        if self._has(*_POINTS, *_COMMAS):
            self._check_marks(points_may_group)
            if self.is_large and self._is_whole and not self._has(*_COMMAS):
                # pandas writes a column of ids this way, once one of them is missing.
                return self._typed(pa.int64(), lambda cell: int(cell.partition(".")[0]))
            return self._typed(pa.float64(), lambda cell: float(cell.replace(",", ".")))
        return TEXT if self._has(Form.CODE) else self._typed(pa.int64(), int)

    @property
    def _is_numeric(self) -> bool:
        words = self._counts[Form.WORDS] + self._counts[Form.BOOLEAN]
        return self._counts.total() - self._counts[Form.MISSING] > 2 * words

    def _note_size(self, number: str) -> None:
        self.is_large = self.is_large or _EXACT_IN_FLOAT32 < abs(float(number)) < math.inf
        self._is_whole = self._is_whole and bool(_WHOLE.fullmatch(number))

    def _check_marks(self, points_may_group: bool) -> None:
        point, comma = self._example(*_POINTS), self._example(*_COMMAS)
        if self._decimal:
            if other := comma if self._decimal == "." else point:
                raise self._refusal(f"holds {other}, against --decimal {self._decimal}. Correct it")
            return
        unsure = comma and not self._has(Form.COMMA) and comma
        unsure = unsure or (points_may_group and not self._has(Form.POINT) and point)
        if point and comma:
            unsure = f"{point} and {comma}"
        if unsure:
            raise self._refusal(
                f"holds {unsure}, where a mark may be decimal or separate thousands. Give "
                "--decimal '.' or ','"
            )

    def _typed(self, arrow_type: pa.DataType, parse: Callable[[str], Any]) -> CellType:
        def parse_cell(cell: str) -> Any:
            return None if form_of(cell) is Form.MISSING else parse(self._ungrouped(cell))

        return CellType(arrow_type, parse_cell)

    def _ungrouped(self, cell: str) -> str:
        if self._decimal and _GROUPED[self._decimal].fullmatch(cell):
            return re.sub(rf"[^-\d{self._decimal}]", "", cell)
        return cell

    def _has(self, *forms: Form) -> bool:
        return any(form in self._counts for form in forms)

    def _example(self, *forms: Form) -> str | None:
        return next((self._examples[form] for form in forms if form in self._examples), None)

    def _refusal(self, problem: str) -> SpecError:
        return SpecError(
            f"Column {self._name!r} {problem}, or keep the column as text with --text "
            f"{self._name!r}."
        )
