"""Merging users' pod template patches, and the field sets of server-side apply."""

from typing import Any

from breakeven_operator.kinds import MANAGER, Object

# The field that identifies an item of a PodSpec's list, where it is not `name`.
_ITEM_KEYS = {"volumeMounts": "mountPath", "ports": "containerPort"}


def merged(base: Any, patch: Any, field: str = "") -> Any:
    """Objects merge and null deletes. Lists of named items merge by name; others are replaced."""
    if isinstance(patch, dict):
        result = dict(base) if isinstance(base, dict) else {}
        for name, value in patch.items():
            result[name] = merged(result.get(name), value, name)
        return {name: value for name, value in result.items() if value is not None}
    key = _ITEM_KEYS.get(field, "name")
    if base and patch and _all_have(key, base) and _all_have(key, patch):
        items = {item[key]: item for item in base}
        for item in patch:
            items[item[key]] = merged(items.get(item[key]), item)
        return list(items.values())
    return patch


def _all_have(key: str, items: object) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, dict) and isinstance(item.get(key), str | int) for item in items
    )


def claim_hand_edits(managed_fields: list[Object]) -> list[Object] | None:
    """Hands the spec fields that kubectl has set to our manager, or None if there are none.

    An apply only restores fields that it names, so what someone added by hand would stay. Once we
    own those fields, the next apply removes them. `kubectl rollout restart` and other controllers
    keep theirs.
    """
    claimed: Object = {}
    entries = []
    for entry in managed_fields:
        manager, fields = entry["manager"], dict(entry.get("fieldsV1", {}))
        if manager.startswith("kubectl") and manager != "kubectl-rollout":
            claimed = merged(claimed, fields.pop("f:spec", {}))
        entries.append({**entry, "fieldsV1": fields})
    ours = [e for e in entries if (e["manager"], e["operation"]) == (MANAGER, "Apply")]
    if not claimed or not ours:
        return None
    ours[0]["fieldsV1"] = merged(ours[0]["fieldsV1"], {"f:spec": claimed})
    return [entry for entry in entries if entry["fieldsV1"]]
