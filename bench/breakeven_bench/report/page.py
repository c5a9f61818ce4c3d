"""A report as one HTML file. It is built as a tree, so that no text can turn into markup."""

import os
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from breakeven_bench.report import charts
from breakeven_bench.report.blocks import BarChart, Block, Figures, LineChart, Report, Table, Text
from breakeven_core.errors import ConfigError

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def check_writable(path: Path) -> None:
    """For before a long run, whose result would otherwise have nowhere to go."""
    if path.is_dir():
        raise ConfigError(f"cannot write the report to {path}: it is a folder")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"cannot write the report to {path}: no such folder, or no permission")


def write_html(report: Report, path: Path) -> None:
    try:
        path.write_text(as_html(report), encoding="utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"cannot write the report to {path}: {error.strerror}") from None


def as_html(report: Report) -> str:
    html = Element("html", lang="en")
    head = SubElement(html, "head")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY})
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "title", report.title)
    _add(head, "style", files(__package__).joinpath("style.css").read_text("utf-8"))
    main = SubElement(SubElement(html, "body"), "main")
    header = SubElement(main, "header")
    _add(header, "h1", report.title)
    _add(header, "p", report.verdict)
    for block in report.blocks:
        _add_block(main, block)
    return "<!doctype html>\n" + tostring(html, encoding="unicode", method="html") + "\n"


def _add_block(main: Element, block: Block) -> None:
    if isinstance(block, Figures):
        figures = SubElement(main, "dl")
        for name, value in block.values.items():
            figure = SubElement(figures, "div")
            _add(figure, "dt", name)
            _add(figure, "dd", value)
        return
    wide = isinstance(block, Text) or (isinstance(block, Table) and len(block.columns) > 2)
    section = _add(main, "section", kind="wide" if wide else "")
    _add(section, "h2", block.title)
    match block:
        case Text():
            for paragraph in block.paragraphs:
                _add(section, "p", paragraph)
            return
        case Table():
            _add_table(section, block)
        case BarChart():
            section.append(charts.bar_chart(block))
        case LineChart():
            section.append(charts.line_chart(block))
            legend = _add(section, "ul", kind="legend")
            for number, series in enumerate(block.series):
                _add(legend, "li", series.name, charts.series_class(number, series))
            if block.shaded:
                _add(legend, "li", block.shaded_name, "shade")
    if block.note:
        _add(section, "p", block.note, "note")


def _add_table(section: Element, block: Table) -> None:
    table = SubElement(section, "table")
    for tag, cells in [("th", block.columns), *(("td", row) for row in block.rows)]:
        row = SubElement(table, "tr")
        for column, cell in enumerate(cells):
            _add(row, tag, cell, "" if column in block.text_columns else "number")


def _add(parent: Element, tag: str, text: str = "", kind: str = "") -> Element:
    child = SubElement(parent, tag, {"class": kind} if kind else {})
    child.text = text
    return child
