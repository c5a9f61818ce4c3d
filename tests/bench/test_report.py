import math
import re
from html.parser import HTMLParser

import pytest

from breakeven_bench import report
from breakeven_bench.report import Axis, Bar, BarChart, LineChart, Point, Report, Series
from breakeven_bench.report.charts import bar_chart, line_chart
from breakeven_bench.report.page import as_html
from breakeven_core.errors import ConfigError

HOSTILE = '</title></style><script src="x">[red]&amp;'


def report_of(text):
    axis, series = Axis(text), Series(text, [Point(1, 1)])
    blocks = [
        report.Figures({text: text}),
        report.Text(text, [text]),
        report.Table(text, [text], [[text]], text),
        LineChart(text, axis, axis, [series], text, [(0, 1)], text),
        BarChart(text, axis, [Bar(text, 1)], text),
    ]
    return Report(text, text, blocks)


def tags_of(html):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, [*dict(attributes)]))
    parser.feed(html)
    return tags


def test_text_stays_text_in_the_page_and_in_the_terminal(capsys):
    assert tags_of(as_html(report_of(HOSTILE))) == tags_of(as_html(report_of("a" * len(HOSTILE))))
    report.print_report(report_of(HOSTILE))
    assert capsys.readouterr().out.count(HOSTILE) == 10


def test_the_page_loads_nothing():
    assert not re.search(r"src=|href=|url\(|@import|<script", as_html(report_of("plain")))


def test_points_are_placed_in_proportion_on_linear_and_log_axes():
    series = Series("line", [Point(1, 0), Point(10, 1), Point(100, 4)])
    svg = line_chart(LineChart("", Axis("", log=True), Axis(""), [series]))
    (x0, y0), (x1, y1), (x2, y2) = [
        (float(circle.get("cx")), float(circle.get("cy"))) for circle in svg.iter("circle")
    ]
    assert x2 - x1 == pytest.approx(x1 - x0, abs=0.2)
    assert y0 - y2 == pytest.approx(4 * (y0 - y1), abs=0.5)
    assert y2 < y0


def test_a_negative_bar_runs_left_from_zero():
    svg = bar_chart(BarChart("", Axis(""), [Bar("gain", 2), Bar("loss", -1)]))
    gain, loss = [(float(bar.get("x")), float(bar.get("width"))) for bar in svg.iter("rect")]
    assert sum(loss) == pytest.approx(gain[0], abs=0.2)
    assert gain[1] == pytest.approx(2 * loss[1], abs=0.2)


@pytest.mark.parametrize("values", [[], [0], [1e-12], [math.nan, math.inf, 3], [-5, -5]])
def test_odd_data_still_draws(values):
    points = [Point(1, value, low=value) for value in values]
    blocks = [
        LineChart("", Axis("", log=True), Axis(""), [Series("", points)]),
        BarChart("", Axis(""), [Bar("", value, low=value) for value in values]),
    ]
    html = as_html(Report("", "", blocks))
    assert html.count("<svg") == 2
    assert not re.search(r"\b(nan|inf)\b", html)


def test_a_place_that_cannot_be_written_is_named_beforehand(tmp_path):
    report.check_writable(tmp_path / "new.html")
    for path in (tmp_path, tmp_path / "missing" / "new.html"):
        with pytest.raises(ConfigError, match="cannot write the report"):
            report.check_writable(path)
