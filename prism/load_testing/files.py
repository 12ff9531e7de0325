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
from prism.load_testing import findings, tables
from prism.load_testing.report import Report, RequestRecord
from prism.storage import written_atomically


@contextmanager
def _writing(path: Path) -> Iterator[TextIO]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            written_atomically(path, 0o666) as temporary,
            temporary.open("w", encoding="utf-8", errors="replace", newline="") as file,
        ):
            yield file
    except OSError as error:
        raise RejectedInput(f"{path} cannot be written: {error.strerror}") from None


def _write_json(report: Report, path: Path) -> None:
    text = msgspec.json.format(msgspec.json.encode(report), indent=1).decode()
    with _writing(path) as file:
        file.write(text + "\n")


def _write_requests(report: Report, path: Path) -> None:
    with _writing(path) as file:
        writer = csv.writer(file)
        writer.writerow(["sessions", "rate", *RequestRecord.__struct_fields__])
        for level in report.levels:
            for record in level.requests:
                values = msgspec.structs.astuple(record)
                cells = [f"{value:.6f}" if isinstance(value, float) else value for value in values]
                writer.writerow([level.sessions, level.rate, *cells])


def _write_page(reports: Mapping[str, Report], path: Path) -> None:
    """`reports` is one report under an empty name, or two under A and B."""
    from prism.load_testing import charts  # matplotlib takes a while to import

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("prism.load_testing", "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["report_title"] = findings.title
    template = environment.get_template("page.html.jinja")
    levels = {name: report.levels for name, report in reports.items()}
    page = template.render(reports=reports, levels=levels, findings=findings, tables=tables, charts=charts)
    with _writing(path) as file:
        file.write(page.lstrip())


def save_report(report: Report, folder: str | os.PathLike[str]) -> None:
    """Write `report.json`, `requests.csv` and `report.html` into a folder, which is made if need be.

    Raises `RejectedInput` if they cannot be written.
    """
    _write_json(report, Path(folder, "report.json"))
    _write_requests(report, Path(folder, "requests.csv"))
    _write_page({"": report}, Path(folder, "report.html"))


def save_comparison(first: Report, second: Report, path: str | os.PathLike[str]) -> None:
    """Write one HTML page with both reports side by side. Raises `RejectedInput` if it cannot be written."""
    _write_page({"A": first, "B": second}, Path(path))
