"""Writes some of a dataset's rows to a new file, with the columns that they were read with."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from pmetal.errors import InputError
from pmetal.files import open_atomically
from pmetal.records import Problem

logger = logging.getLogger(__name__)


def check_new_file(path: Path, flag: str) -> None:
    if path.suffix not in (".jsonl", ".parquet"):
        raise InputError(f"{flag} {path}: give a name that ends in .jsonl or .parquet.")
    if path.exists():
        raise InputError(f"{flag} {path} exists. Name a new file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        path.unlink()
    except OSError as error:
        raise InputError(f"{flag} {path}: {error.strerror}. Name another file.") from None


def write_rows(path: Path, problems: Sequence[Problem]) -> None:
    """A row that JSON cannot hold, such as one with an image's bytes, needs Parquet."""
    rows = [dict(problem.columns) for problem in problems]
    try:
        with open_atomically(path) as file:
            if path.suffix == ".parquet":
                import pyarrow
                import pyarrow.parquet

                names = dict.fromkeys(name for row in rows for name in row)
                columns = {name: [row.get(name) for row in rows] for name in names}
                pyarrow.parquet.write_table(pyarrow.table(columns), file)
            else:
                lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
                file.write("".join(lines).encode())
    except (TypeError, ValueError) as error:
        other = ".jsonl" if path.suffix == ".parquet" else ".parquet"
        raise InputError(f"{path} cannot hold these rows: {error}. Name a {other} file.") from None
    if any(isinstance(image, Path) for problem in problems for image in problem.images):
        logger.info("The rows name their images by path, so keep %s beside the dataset.", path)
