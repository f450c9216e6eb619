"""Formatting rows as CSV text that a spreadsheet opens without evaluating any cell."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, repeat
from operator import itemgetter
from typing import Any

_FORMULA_PATTERN = re.compile(r"\s*[=+@-]|[\t\r]")


def format_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    """Return a header of `columns`, and those values of each row."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(columns)
    rows = list(rows)
    cells_by_column = (_escape_formulas(list(map(itemgetter(column), rows))) for column in columns)
    writer.writerows(zip(*cells_by_column, strict=True))
    return buffer.getvalue()


def _escape_formulas(cells: list[Any]) -> list[Any]:
    """Put an apostrophe before each text that a spreadsheet would evaluate as a formula."""
    texts = set(compress(cells, map(isinstance, cells, repeat(str))))
    formulas = set(filter(_FORMULA_PATTERN.match, texts))
    if not formulas:
        return cells
    return [f"'{cell}" if isinstance(cell, str) and cell in formulas else cell for cell in cells]
