"""Finding a stray quote, which makes a CSV parser take the following rows for one cell."""

import csv
import warnings
from collections.abc import Iterable, Iterator

from daskelm._errors import UserError


def check_quotes(lines: Iterable[str], delimiter: str, path: str, first_line: int) -> None:
    """Parse strictly, which is slow: for files in which some cell runs over several lines."""
    record: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield line

    reader, line, warned = (
        csv.reader(recorded(), delimiter=delimiter, strict=True),
        first_line,
        False,
    )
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
        like_rows = (text.count(delimiter) >= n_cells - 1 > 0 for text in record)
        if len(record) > 1 and not warned and all(like_rows):
            warned = True
            warnings.warn(
                f"Quotes join lines {line:,} to {line + len(record) - 1:,} of {path} into one row, "
                "though each looks like a row. If they are rows, remove the quotes.",
                stacklevel=1,
            )
        line += len(record)
        record.clear()
