"""vLLM takes minutes to start, so its pods are replaced only when the user or a toggle asks. Pure.

The Deployment carries its last two templates in an annotation, each with what it was made for. A
later operator applies them as they are, although it would build others. So an upgrade restarts
nothing, hand edits are still undone, and a rollback returns to the very pods that were running.
"""

import json
from hashlib import sha256

import msgspec

from breakeven_core.resources import ServedModel
from breakeven_operator.kinds import TEMPLATES_ANNOTATION, Object
from breakeven_operator.pod_parts import Installation
from breakeven_operator.vllm_pods import default_image, vllm_template
from breakeven_operator.workloads import Workload

_NOT_IN_PODS = {"replicas", "served_names", "caching", "paused", "api_keys_secret", "rollout"}


class _Kept(msgspec.Struct):
    spec: str
    """A digest of the settings."""
    caching: bool
    restarted_at: str
    image: str
    template: Object


def vllm_deployment_parts(
    model: ServedModel, engines: Workload, token: str, installation: Installation, *, caching: bool
) -> tuple[Object, dict[str, str]]:
    """The pod template, and the Deployment's annotations."""
    spec, kept = _digest(model, token), _read(engines.deployment)
    wanted = spec, caching, _restarted_at(engines.deployment)
    usable = kept if engines.has_old_pods else kept[:1]
    chosen = next((k for k in usable if (k.spec, k.caching, k.restarted_at) == wanted), None)
    if not chosen:
        # A toggle brings the new adapter, but never another vLLM, whose tax would be unknown.
        same = kept and kept[0].spec == spec
        image = kept[0].image if same else model.spec.image or default_image(model.spec)
        template = vllm_template(model, image, token, installation, caching=caching)
        chosen = _Kept(*wanted, image, template)
    history = [chosen, *(each for each in kept if each is not chosen)][:2]
    return chosen.template, {TEMPLATES_ANNOTATION: msgspec.json.encode(history).decode()}


def has_the_spec(deployment: Object | None, model: ServedModel, token: str) -> bool:
    """False from a change of the pods' settings until it has been applied."""
    return [each.spec for each in _read(deployment)[:1]] == [_digest(model, token)]


def vllm_image(model: ServedModel, deployment: Object | None) -> str:
    kept = _read(deployment)
    return model.spec.image or (kept[0].image if kept else default_image(model.spec))


def _digest(model: ServedModel, token: str) -> str:
    """Defaults are left out, so that a new field changes nothing."""
    spec = model.spec.model_dump(exclude_defaults=True, exclude=_NOT_IN_PODS | {"router"})
    inputs = json.dumps([spec, model.spec.router.image, token], sort_keys=True)
    return sha256(inputs.encode()).hexdigest()[:16]


def _read(deployment: Object | None) -> list[_Kept]:
    annotations = deployment["metadata"].get("annotations", {}) if deployment else {}
    try:
        return msgspec.json.decode(annotations.get(TEMPLATES_ANNOTATION, "[]"), type=list[_Kept])
    except msgspec.DecodeError:
        return []


def _restarted_at(deployment: Object | None) -> str:
    """`kubectl rollout restart` is a rollout too."""
    metadata = deployment["spec"]["template"]["metadata"] if deployment else {}
    return str(metadata.get("annotations", {}).get("kubectl.kubernetes.io/restartedAt", ""))
