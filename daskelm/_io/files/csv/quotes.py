"""Finding a stray quote, which makes a CSV parser take the following rows for one cell."""

import csv
import re
from collections.abc import Iterable, Iterator

from daskelm._data.text.cells import MISSING, NUMBER
from daskelm._errors import UserError

_MOST_LINES = 10  # of a note whose every line has, by chance, the separators of a row


def check_quotes(lines: Iterable[str], delimiter: str, path: str, first_line: int) -> None:
    """Parse strictly, which is slow: for files in which some cell runs over several lines."""
    record: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield line

    reader, line = csv.reader(recorded(), delimiter=delimiter, strict=True), first_line
    while True:
        try:
            n_cells = len(next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            # Within one line no row is lost, and spaces after a quote are common.
            if len(record) > 1 or "end of data" in str(error):
                raise UserError(
                    f"A quote in line {line:,} of {path} is never closed: {record[0][:60]!r}. "
                    "Close it, or remove it."
                ) from error
            n_cells = 0
        # Two stray quotes can be valid CSV, as ditto marks are.
        if len(record) > 1 and _are_rows(record, delimiter, n_cells):
            raise UserError(
                f"Quotes join lines {line:,} to {line + len(record) - 1:,} of {path} into one row, "
                "though each looks like a row. Remove the quotes, or double them inside quotes."
            )
        line += len(record)
        record.clear()


def _are_rows(lines: list[str], delimiter: str, n_cells: int) -> bool:
    """Whether each line has a row's cells, and of few lines, numbers where the first has them."""
    first, *rest = (line.split(delimiter) for line in lines if line.strip())
    if not all(len(cells) >= n_cells > 1 for cells in (first, *rest)):
        return False
    numeric = [i for i, cell in enumerate(first[:n_cells]) if re.match(NUMBER, cell.strip())]
    cells = (own[i].strip().lower() for own in rest for i in numeric)
    alike = all(cell in MISSING or re.match(NUMBER, cell.strip('"')) for cell in cells)
    return len(rest) >= _MOST_LINES or alike
