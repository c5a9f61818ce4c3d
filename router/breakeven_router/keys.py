"""API keys. Each is a tenant with a cache of its own.

A shared cache would tell one tenant of another's prompts, through `cached_tokens` and timing.
"""

import asyncio
import hmac
import logging
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from aiohttp import web

from breakeven_core.errors import ConfigError, RequestError
from breakeven_core.serving import bearer_token

log = logging.getLogger(__name__)

_REREAD_SECONDS = 2
_MAX_SALT_CHARS = 1024


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str = ""
    key: bytes = field(default=b"", repr=False)

    def salt(self, cache_salt: object) -> str:
        """It depends on the key alone, so every router replica gives the same one."""
        if cache_salt is None:
            cache_salt = ""
        if not isinstance(cache_salt, str) or len(cache_salt) > _MAX_SALT_CHARS:
            raise RequestError(
                f"cache_salt must be a string of at most {_MAX_SALT_CHARS} characters",
                param="cache_salt",
            )
        if not self.key:
            return cache_salt
        return hmac.digest(self.key, cache_salt.encode(), "sha256").hex()


def lora_salt(name: str, salt: str) -> str:
    """A LoRA changes every block's KV, so each has a chain of hashes of its own."""
    return sha256(sha256(name.encode()).digest() + salt.encode()).hexdigest()


class ApiKeys:
    """One `key`, and a `folder` with a file for each tenant and a key on each of its lines."""

    def __init__(self, key: str | None = None, folder: Path | None = None) -> None:
        self._fixed = [Tenant("default", key.strip().encode())] if key and key.strip() else []
        self._folder = folder
        self.required = bool(key or folder)
        self._problems: list[str] = []
        self._tenants, problems = self._read()
        if problems:
            raise ConfigError(problems[0])
        if self.required and not self._tenants:
            raise ConfigError(
                f"{folder} holds no API key: add a file with one"
                if folder
                else "the API key is blank"
            )

    def tenant(self, request: web.Request) -> Tenant:
        if not self.required:
            return Tenant()
        anthropic_key = request.headers.get("x-api-key", "").strip()
        for key in (bearer_token(request), anthropic_key.encode(errors="surrogateescape")):
            # Looking up the digest, and not the key, takes a time that says nothing of any key.
            if tenant := self._tenants.get(sha256(key).digest()):
                return tenant
        raise RequestError(
            "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'",
            status=401,
            code="invalid_api_key",
        )

    async def follow_folder(self) -> None:
        """Picks up added, changed and removed keys. A key that cannot be read does not work."""
        while self._folder:
            await asyncio.sleep(_REREAD_SECONDS)
            self._tenants, problems = await asyncio.to_thread(self._read)
            for problem in problems:
                if problem not in self._problems:
                    log.warning("%s", problem)
            self._problems = problems

    def _read(self) -> tuple[dict[bytes, Tenant], list[str]]:
        tenants, problems, files = list(self._fixed), [], []
        try:
            files = sorted(self._folder.iterdir()) if self._folder else []
        except OSError as error:
            problems.append(f"cannot read the API keys in {self._folder}: {error.strerror}")
        # Kubernetes keeps a mounted Secret's versions in hidden folders.
        for file in (file for file in files if not file.name.startswith(".") and file.is_file()):
            try:
                lines = [line.strip() for line in file.read_text("utf-8-sig").splitlines()]
            except (OSError, UnicodeDecodeError) as error:
                cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
                problems.append(f"cannot read the API key in {file}: {cause}")
                continue
            keys = [line for line in lines if line and not line.startswith("#")]
            tenants += [Tenant(file.name, key.encode()) for key in keys]
        return {sha256(tenant.key).digest(): tenant for tenant in tenants}, problems
