"""Write a report's files."""

import csv
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import jinja2
import msgspec

from prism.errors import RejectedInput
from prism.load_testing import tables
from prism.load_testing.report import Report, Request
from prism.storage import written_atomically


@contextmanager
def _writing(path: Path) -> Iterator[TextIO]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with written_atomically(path, 0o666) as temporary, temporary.open("w", -1, "utf-8", "replace", "") as file:
            yield file
    except OSError as error:
        raise RejectedInput(f"{path} cannot be written: {error.strerror}") from None


def _write_page(reports: Mapping[str, Report], path: Path) -> None:
    from prism.load_testing import charts  # matplotlib takes a while to import

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("prism.load_testing", "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["title_of"] = tables.title
    levels = {name: report.levels for name, report in reports.items()}
    page = environment.get_template("page.html.jinja").render(
        reports=reports, levels=levels, tables=tables, charts=charts
    )
    with _writing(path) as file:
        file.write(page.lstrip())


def save_report(report: Report, folder: str | os.PathLike[str]) -> None:
    """Write `report.json`, `requests.csv` and `report.html`."""
    with _writing(Path(folder) / "report.json") as file:
        print(msgspec.json.format(msgspec.json.encode(report), indent=1).decode(), file=file)
    with _writing(Path(folder) / "requests.csv") as file:
        rows = csv.writer(file)
        rows.writerow(["sessions", "rate", *Request.__struct_fields__])
        for level in report.levels:
            for request in level.requests:
                cells = (f"{cell:.6f}" if type(cell) is float else cell for cell in msgspec.structs.astuple(request))
                rows.writerow([level.sessions, level.rate, *cells])
    _write_page({"": report}, Path(folder) / "report.html")


def save_comparison(first: Report, second: Report, path: str | os.PathLike[str]) -> None:
    """Write one page with both reports side by side."""
    _write_page({"A": first, "B": second}, Path(path))
