"""A model's two Secrets: the engine token and the API keys. Each is generated once."""

import base64
import re
import secrets
import time

from breakeven_core.resources import ServedModel
from breakeven_operator.api import Api
from breakeven_operator.kinds import SECRET, Object
from breakeven_operator.pod_parts import TOKEN_ENTRY, TOKEN_SECRET
from breakeven_operator.pods import KEYS_SECRET
from breakeven_operator.problems import Problem
from breakeven_operator.writer import Writer

# The operator may not watch Secrets, so it looks at its own this often.
RECHECK_SECONDS = 30


class Credentials:
    def __init__(self, writer: Writer, api: Api) -> None:
        self._writer, self._api = writer, api
        self._checked: tuple[int | None, float] = (None, 0)
        self.token = ""

    async def ensure(self, model: ServedModel) -> None:
        generation, checked_at = self._checked
        fresh = time.monotonic() - checked_at < RECHECK_SECONDS
        if fresh and generation == model.metadata.generation:
            return
        started = time.monotonic()
        await self._ensure_token()
        if model.spec.api_keys_secret:
            await self._require_keys(model.spec.api_keys_secret)
        else:
            await self._ensure_keys()
        self._checked = (model.metadata.generation, started)

    async def _ensure_token(self) -> None:
        """A token that has gone is put back as it was, since the pods still hold it."""
        secret = await self._read(TOKEN_SECRET)
        stored = base64.b64decode(_entries(secret).get(TOKEN_ENTRY, ""))
        if re.fullmatch(rb"[!-~]+", stored.strip()):  # anything else cannot go in a header
            self.token = stored.strip().decode()
        elif stored or not self.token:  # whoever overwrote a token does not want it back
            self.token = secrets.token_urlsafe(32)
        missing = {} if stored == self.token.encode() else {TOKEN_ENTRY: self.token}
        await self._complete(TOKEN_SECRET, secret, missing)

    async def _ensure_keys(self) -> None:
        """Entries are the user's to rotate. A deleted key may have leaked, so a new one is made."""
        secret = await self._read(KEYS_SECRET)
        missing = {} if _entries(secret) else {"default": f"sk-{secrets.token_urlsafe(32)}"}
        await self._complete(KEYS_SECRET, secret, missing)

    async def _require_keys(self, name: str) -> None:
        if not _entries(await self._api.get(SECRET.path(self._writer.owner.namespace, name))):
            raise Problem(
                "KeysMissing",
                f"spec.apiKeysSecret names Secret {name}, which is missing or empty: "
                "create it with one entry per tenant",
            )

    async def _read(self, suffix: str) -> Object | None:
        return await self._writer.read_own(SECRET, self._writer.owner.child_name(suffix))

    async def _complete(self, suffix: str, secret: Object | None, missing: dict[str, str]) -> None:
        """Both writes fail if the Secret has changed since it was read."""
        owner = self._writer.owner
        metadata = owner.child_metadata(suffix, suffix)
        if secret is None:
            body = SECRET.new(metadata, stringData=missing)
            await self._api.create(SECRET.path(owner.namespace), body)
        elif missing or not secret["metadata"].get("ownerReferences"):
            metadata["resourceVersion"] = secret["metadata"]["resourceVersion"]
            path = SECRET.path(owner.namespace, metadata["name"])
            await self._api.merge(path, {"metadata": metadata, "stringData": missing})
        else:
            return
        self._writer.log(f"{'updated' if secret else 'created'} Secret {metadata['name']}")


def _entries(secret: Object | None) -> dict[str, str]:
    return secret.get("data", {}) if secret else {}
