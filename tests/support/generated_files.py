"""The files that come from the resource models and the chart. `make generate` writes them."""

import subprocess

import yaml

from breakeven_operator.crds import definitions
from tests.support.kubernetes import tools
from tests.support.kubernetes.cluster import CHART

_NOTICE = "# Written by `make generate`. Do not edit.\n"
_NAMESPACE = "apiVersion: v1\nkind: Namespace\nmetadata:\n  name: breakeven\n"
_REFERENCE = tools.ROOT / "docs/resources.md"
_REFERENCE_MARK = "<!-- `make generate` writes the rest of this page. -->\n"


def generated_files():
    """Paths and contents, each made only when it is asked for: later ones read earlier ones."""
    crds = yaml.safe_dump_all(definitions(), sort_keys=False, allow_unicode=True, width=100)
    yield CHART / "files/crds.yaml", _NOTICE + crds
    yield tools.ROOT / "manifests/install.yaml", _NOTICE + _NAMESPACE + _rendered_chart()
    introduction = _REFERENCE.read_text().partition(_REFERENCE_MARK)[0]
    yield _REFERENCE, introduction + _REFERENCE_MARK + "".join(map(_reference, definitions()))


def _rendered_chart():
    command = [tools.helm(), "template", "breakeven", CHART, "--namespace", "breakeven"]
    rendered = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return rendered.replace(_NOTICE, "")


def _reference(definition):
    kind = definition["spec"]["names"]["kind"]
    parts = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    header = "| Field | Type | Default | Meaning |\n|---|---|---|---|\n"
    return "".join(
        f"\n## {kind} {part}\n\n{parts[part]['description']}\n\n{header}"
        + "".join(_rows(parts[part]))
        for part in ("spec", "status")
    )


def _rows(schema, prefix=""):
    required = schema.get("required", [])
    for name, field in sorted(
        schema.get("properties", {}).items(), key=lambda item: item[0] not in required
    ):
        default = field.get("default", {})
        shown = "" if default == {} else f"`{yaml.safe_dump(default).splitlines()[0]}`"
        if name in required:
            shown = "required"
        yield f"| `{prefix}{name}` | {_type(field)} | {shown} | {field['description']} |\n"
        yield from _rows(field, f"{prefix}{name}.")
        yield from _rows(field.get("items", {}), f"{prefix}{name}[].")


def _type(field):
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    if "items" in field:
        return f"list of {_type(field['items'])}s"
    return "map" if "additionalProperties" in field else field["type"]


if __name__ == "__main__":
    for path, text in generated_files():
        path.write_text(text)
