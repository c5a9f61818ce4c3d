"""The work of `breakeven status`: models' statuses, from `breakeven up` or a cluster."""

import json
import os
import subprocess
from typing import Any

import httpx
from pydantic import TypeAdapter, ValidationError
from rich import box
from rich.console import Console
from rich.table import Table

from breakeven_core.decision import percent
from breakeven_core.diagnosis import Misses
from breakeven_core.errors import ConfigError
from breakeven_core.protocol import API_KEY_VARIABLE
from breakeven_core.resources import GROUP, ServedModelStatus
from breakeven_core.urls import api_root

_STATUSES = TypeAdapter(dict[str, ServedModelStatus])


def report(url: str, in_cluster: bool, namespace: str | None, as_json: bool) -> None:
    source = "the cluster" if in_cluster else url
    try:
        found = _from_cluster(namespace) if in_cluster else _from_server(source)
        statuses = _STATUSES.validate_python(found, extra="ignore")  # it may be a later release
    except (ValidationError, json.JSONDecodeError, UnicodeDecodeError):
        raise ConfigError(f"{source} did not answer with Breakeven's status") from None
    if as_json:
        print(json.dumps(found, indent=2))
    elif statuses:
        _show(statuses)
    else:
        print("No ServedModel was found.")


def _from_server(url: str) -> Any:
    base = api_root(url)
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
    try:
        response = httpx.get(f"{base}/status", headers=headers, timeout=30, trust_env=False)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ConfigError(
            f"no answer from {base} ({error}): start `breakeven up`, or give --port or --cluster"
        ) from None
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise ConfigError(f"{base} wants an API key: set {API_KEY_VARIABLE} to one of its keys")
    if not response.is_success:
        raise ConfigError(
            f"{base}/status answered {response.status_code}, so it is not `breakeven up`; "
            "for a cluster, use --cluster"
        )
    return response.json()


def _from_cluster(namespace: str | None) -> Any:
    scope = "--all-namespaces" if namespace is None else f"--namespace={namespace}"
    command = ["kubectl", "get", f"servedmodels.{GROUP}", scope, "--output=json"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except OSError:
        raise ConfigError("--cluster needs kubectl on the PATH") from None
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip().rpartition("\n")[2]
        raise ConfigError(f"kubectl failed: {cause}") from None
    return {
        "{namespace}/{name}".format(**item["metadata"]): item.get("status", {})
        for item in json.loads(listing)["items"]
    }


def _show(statuses: dict[str, ServedModelStatus]) -> None:
    table = Table("Model", "Ready", "Caching", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("Hit rate", "Tax", "Break-even"):
        table.add_column(heading, justify="right")
    table.add_column("Reason")
    notes = []
    for name, status in statuses.items():
        ready = f"{status.ready_replicas}/{status.replicas or status.ready_replicas}"
        notes += [f"{name}: {c.message}" for c in status.conditions if _is_bad(c.type, c.status)]
        if caching := status.caching:
            shares = (caching.hit_rate, caching.tax, caching.break_even_hit_rate)
            figures = ("-" if share is None else percent(share) for share in shares)
            table.add_row(name, ready, "on" if caching.enabled else "off", *figures, caching.reason)
            notes.append(f"{name}: {caching.message}")
            notes += [f"{name}: {line}" for line in _explain(caching.misses)]
            if advice := caching.size_advice:
                setting = f"engine.hostCacheSize: {advice.host_cache_size}"
                notes.append(f"{name}: {advice.message} (set {setting})")
        else:
            table.add_row(name, ready)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # so that no name is cut short in a pipe
    console.print(table)
    console.print("", *notes, sep="\n", soft_wrap=True)


def _explain(misses: Misses | None) -> list[str]:
    if misses is None:
        return []
    shares = ", ".join(f"{percent(share)} {cause}" for cause, share in misses.shares().items())
    reuse = f"{percent(misses.reuse)} of prompt tokens repeat earlier ones"
    lines = [f"{reuse}: {shares}" if misses.reuse else reuse]
    if misses.other_tenant:
        lines.append(f"{percent(misses.other_tenant)} more repeat only another tenant's prompts")
    return lines + [
        f"{percent(fault.lost)} more are lost at {fault.place}, where {fault.problem}: {fault.fix}"
        for fault in misses.faults
    ]


def _is_bad(condition: str, status: str) -> bool:
    return condition == "Ready" and status != "True"
