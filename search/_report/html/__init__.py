"""Writes a sweep as one offline HTML page and a CSV file. Importing this loads neither PyTorch nor Plotly."""

from contextlib import closing
from pathlib import Path

from search._report.html.table import as_csv
from search._report.view import read_view
from search._store.database import SweepDatabase
from trainers._io.errors import bad_input
from trainers._io.files import write_atomically


def write_report(folder: Path) -> list[Path]:
    """Writes report.html and trials.csv from the folder alone, whether or not its sweep has ended."""
    with closing(SweepDatabase(folder)) as database:
        view = read_view(folder, database)
        table = as_csv(view)

        from search._report.html.page import as_html

        contents = {folder / "report.html": as_html(view, table), folder / "trials.csv": table}
    for path, content in contents.items():
        try:
            write_atomically(path, content)
        except OSError as error:
            remedy = "Copy the sweep's folder to a place with room that you can write to"
            raise bad_input(path, None, f"cannot be written: {error.strerror}", remedy) from error
    return list(contents)
