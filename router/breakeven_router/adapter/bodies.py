"""A client's request, as vLLM is given it: under the tenant's salt, and sharing nothing. Pure."""

from dataclasses import dataclass
from hashlib import sha256

from breakeven_core.errors import RequestError
from breakeven_core.prompts import Body

COMPLETION_PATHS = ("/v1/chat/completions", "/v1/completions")
_UNCACHED_PATHS = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")
_REPORT_MODE = "kv_cache_report_mode"
_STORE = "a stored response would be open to other tenants, and lost at a restart"
_REFUSED = {
    "previous_response_id": f"{_STORE}. Send the earlier turns in `input`",
    "background": f"{_STORE}. Stream the response",
    "kv_transfer_params": "it reads caches that are not the tenant's",
    "ec_transfer_params": "it reads caches that are not the tenant's",
    "mm_payload": "it reads caches that are not the tenant's",
}


@dataclass(frozen=True, slots=True)
class Additions:
    """What vLLM is asked for only to fill the receipt. The client must not see it."""

    token_ids: bool = False
    usage: bool = False


def prepare(path: str, body: Body, root: bytes, *, want_ids: bool, report_hits: bool) -> Additions:
    """Changes `body` in place. `root` is the digest that the prompt's hashes chain from."""
    extra = body.get("vllm_xargs") or {}
    for field, why in _REFUSED.items():
        if body.get(field) or (isinstance(extra, dict) and extra.get(field)):
            raise RequestError(f"{field} is not supported: {why}", param=field)
    _own_media([body.get("messages"), body.get("input")], root)
    if path in _UNCACHED_PATHS:
        body.pop("cache_salt", None)
        return Additions()
    body["cache_salt"] = root.hex()
    if path == "/v1/responses":
        body["store"] = False
    if isinstance(extra, dict) and path != "/v1/embeddings":
        extra.pop(_REPORT_MODE, None)
        if report_hits:
            body["vllm_xargs"] = {**extra, _REPORT_MODE: "full"}
    if path not in COMPLETION_PATHS:
        return Additions()

    # With `echo`, asking for ids would take the prompt's text out of the reply.
    ids = want_ids and not body.get("return_token_ids") and not body.get("echo")
    if ids:
        body["return_token_ids"] = True
    options = body.get("stream_options") or {}
    usage = bool(body.get("stream")) and isinstance(options, dict)
    if usage := usage and not options.get("include_usage"):
        body["stream_options"] = {"include_usage": True}
    return Additions(ids, usage)


def _own_media(value: object, root: bytes) -> None:
    """vLLM finds a cached image by the `uuid` that a client gives, whoever sent it first."""
    if isinstance(value, list):
        for item in value:
            _own_media(item, root)
    elif isinstance(value, dict):
        if value.get("uuid") is not None:
            value["uuid"] = sha256(root + str(value["uuid"]).encode()).hexdigest()
        _own_media([value.get("content"), value.get("output")], root)
