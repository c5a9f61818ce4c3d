"""`breakeven status`."""

from typing import Annotated

from typer import Option


def run(
    port: Annotated[int, Option(min=1, max=65535, help="The port of `breakeven up`.")] = 8000,
    url: Annotated[str | None, Option(help="Its address, if it is on another machine.")] = None,
    cluster: Annotated[
        bool, Option("--cluster", help="Ask kubectl's current cluster instead.")
    ] = False,
    namespace: Annotated[
        str | None, Option("--namespace", "-n", help="Only this namespace of the cluster.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print {name: status} as JSON.")] = False,
) -> None:
    """Show each model's hit rate, tax, decision and advice."""
    from breakeven_cli.work.status import report

    report(url or f"http://127.0.0.1:{port}", cluster or namespace is not None, namespace, as_json)
