"""The CustomResourceDefinitions, generated from the pydantic models."""

from typing import Any

from pydantic import BaseModel

from breakeven_core.cache_benchmark import CacheBenchmark
from breakeven_core.resources import GROUP, VERSION, ServedModel
from breakeven_operator.kinds import CACHE_BENCHMARK, SERVED_MODEL, Kind, Object

# Names of children add a suffix, and must fit the 63 characters of a Service or label.
_NAME_RULE = {
    "rule": "self.metadata.name.size() <= 56 && self.metadata.name.matches('^[a-z]')",
    "message": "metadata.name must start with a letter and have at most 56 characters",
}
_AGE = {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}


def definitions() -> list[Object]:
    ready = '.status.conditions[?(@.type=="Ready")]'
    model_columns = {
        "Ready": f"{ready}.status",
        "Engines": ".status.columns.engines",
        "Caching": ".status.columns.caching",
        "Hit rate": ".status.columns.hitRate",
        "Tax": ".status.columns.tax",
        "Break-even": ".status.columns.breakEven",
        "Health": '.status.conditions[?(@.type=="Degraded")].reason',
    }
    wide = {
        "Decision": ".status.caching.reason",
        "Model": ".spec.model",
        "Endpoint": ".status.endpoint",
    }
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    benchmark_columns = {
        "Model": ".spec.servedModel",
        "Phase": ".status.phase",
        "Message": ".status.message",
    }
    return [
        _definition(SERVED_MODEL, ServedModel, model_columns, wide, {"scale": scale}),
        _definition(CACHE_BENCHMARK, CacheBenchmark, benchmark_columns, {}, {}),
    ]


def _definition(
    kind: Kind,
    model: type[BaseModel],
    columns: dict[str, str],
    wide_columns: dict[str, str],
    subresources: Object,
) -> Object:
    def column(name: str, path: str) -> Object:
        priority = {"priority": 1} if name in wide_columns else {}
        return {"name": name, "type": "string", "jsonPath": path, **priority}

    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, **subresources},
        "additionalPrinterColumns": [
            *(column(name, path) for name, path in (columns | wide_columns).items()),
            _AGE,
        ],
        "schema": {"openAPIV3Schema": resource_schema(model)},
    }
    names = {"kind": kind.name, "plural": kind.plural, "singular": kind.name.lower()}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # Deleting a CRD deletes its resources, so `helm uninstall` must leave it.
        "metadata": {
            "name": f"{kind.plural}.{GROUP}",
            "annotations": {"helm.sh/resource-policy": "keep"},
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {**names, "categories": ["breakeven"]},
            "versions": [version],
        },
    }


def resource_schema(model: type[BaseModel]) -> Object:
    source = model.model_json_schema()
    parts = {
        name: _structural(source["properties"][name], source["$defs"], defaults=name == "spec")
        for name in ("spec", "status")
    }
    header = {
        "apiVersion": {"type": "string", "description": f"`{GROUP}/{VERSION}`."},
        "kind": {"type": "string", "description": f"`{model.__name__}`."},
        "metadata": {"type": "object"},
    }
    return {
        "type": "object",
        "description": source["description"],
        "required": ["spec"],
        "properties": header | parts,
        "x-kubernetes-validations": [_NAME_RULE],
    }


def _structural(node: Object, shared: Object, *, defaults: bool) -> Object:
    """JSON Schema → Kubernetes' subset of OpenAPI 3.0, with no references and no nulls."""
    node = dict(node)
    if choices := node.pop("anyOf", None):
        [present] = [choice for choice in choices if choice.get("type") != "null"]
        node = present | node
    if reference := node.pop("$ref", None):
        node = shared[reference.rpartition("/")[2]] | node
    node.pop("title", None)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if flag in node:
            node |= {bound: node[flag], flag: True}

    default: Any = node.pop("default", None)
    if defaults and default not in (None, [], {}):
        node["default"] = {} if "properties" in node else default  # the fields default themselves

    if "properties" in node:
        node["properties"] = {
            name: _structural(field, shared, defaults=defaults)
            for name, field in node["properties"].items()
        }
    match node.pop("additionalProperties", None):
        case True:
            node["x-kubernetes-preserve-unknown-fields"] = True
        case dict(values):
            node["additionalProperties"] = _structural(values, shared, defaults=defaults)
    if "items" in node:
        node["items"] = _structural(node["items"], shared, defaults=defaults)
    return node
