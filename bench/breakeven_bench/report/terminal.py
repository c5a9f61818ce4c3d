"""A report's text and tables, for the terminal."""

from rich import box, table
from rich.console import Console

from breakeven_bench.report.blocks import Figures, Report, Table, Text

_WIDTH_IN_A_PIPE = 120


def print_report(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_PIPE
    console.print(report.title, style="bold")
    for block in report.blocks:
        match block:
            case Figures():
                grid = table.Table.grid(padding=(0, 2))
                for figure in block.values.items():
                    grid.add_row(*figure)
                console.print("", grid)
            case Text():
                console.print(f"\n{block.title}", style="bold")
                console.print(*block.paragraphs, sep="\n", soft_wrap=True)
            case Table():
                console.print(f"\n{block.title}", style="bold")
                console.print(_table(block))
                if block.note:
                    console.print(block.note, style="dim", soft_wrap=True)
    # The verdict comes last, where it is still on the screen.
    console.print(f"\n{report.verdict}", style="bold", soft_wrap=True)


def _table(block: Table) -> table.Table:
    grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, heading in enumerate(block.columns):
        is_text = column in block.text_columns
        grid.add_column(heading, justify="left" if is_text else "right", overflow="fold")
    for row in block.rows:
        grid.add_row(*row)
    return grid
