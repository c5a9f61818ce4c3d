"""The API server, through the official client's credentials and transport.

Objects stay plain JSON: the client's typed models are slow, and drop fields that they do not know.
"""

import json
import os
from collections.abc import AsyncIterator
from pathlib import Path
from urllib.parse import urlencode

import aiohttp
import msgspec
import yaml
from kubernetes.aio import client, config

from breakeven_core.errors import BreakevenError, ConfigError
from breakeven_operator.kinds import MANAGER, Object

_TIMEOUT_SECONDS = 30
_PAGE_SIZE = 200
_APPLY = "application/apply-patch+yaml"


class ApiError(BreakevenError):
    """A call failed. `status` is 0 if no answer came."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """The server judged the request, so the same one will fail again."""
        # Server-side apply reports a field that does not fit the schema as a 500.
        return self.status in (400, 403, 422) or "failed to create typed patch" in str(self)


class Api:
    def __init__(self) -> None:
        self.credentials = client.Configuration()
        self._client = client.ApiClient(self.credentials)
        self._certificates: tuple[str | None, ...] = ()

    async def log_in(self) -> None:
        """Reads the kubeconfig, or else the pod's service account. Call again for fresh tokens."""
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not _has_kubeconfig():
                config.load_incluster_config(self.credentials)
            else:
                await config.load_kube_config(client_configuration=self.credentials)
            await self._use_certificates()
        # The loader checks nothing, so a file that is no kubeconfig gives a TypeError.
        except (config.ConfigException, OSError, TypeError, yaml.YAMLError) as error:
            cause = " ".join(str(error).split())
            raise ConfigError(
                f"no cluster to connect to: {config.KUBE_CONFIG_DEFAULT_LOCATION} is missing or "
                f"is no kubeconfig ({cause})"
            ) from None

    async def _use_certificates(self) -> None:
        """A client reads them once. Replacing it ends its open calls, so that is done rarely."""
        login = self.credentials
        certificates = (login.ssl_ca_cert, login.cert_file, login.key_file)
        if certificates != self._certificates:
            stale, self._client = self._client, client.ApiClient(login)
            self._certificates = certificates
            await stale.close()

    async def close(self) -> None:
        await self._client.close()

    async def authorization(self) -> str | None:
        header: str | None = await self.credentials.get_api_key_with_prefix("BearerToken")
        return header

    async def get(self, path: str) -> Object | None:
        try:
            return await self._call("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def pages(self, path: str, selector: str) -> AsyncIterator[Object]:
        query = {"labelSelector": selector, "limit": str(_PAGE_SIZE)}
        while True:
            yield (page := await self._call("GET", path, query))
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def create(self, path: str, body: Object) -> Object:
        return await self._call("POST", path, {"fieldManager": MANAGER}, body)

    async def apply(self, path: str, body: Object) -> Object:
        query = {"fieldManager": MANAGER, "force": "true"}
        return await self._call("PATCH", path, query, body, _APPLY)

    async def merge(self, path: str, patch: Object) -> Object:
        query = {"fieldManager": MANAGER}
        return await self._call("PATCH", path, query, patch, "application/merge-patch+json")

    async def delete(self, path: str) -> None:
        """Its own children go too, which for a Job is not the default."""
        try:
            await self._call("DELETE", path, {"propagationPolicy": "Background"})
        except ApiError as error:
            if error.status != 404:
                raise

    async def _call(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: Object | None = None,
        content_type: str = "application/json",
    ) -> Object:
        url = f"{self.credentials.host}{path}?{urlencode(query or {})}"
        headers = {"Content-Type": content_type, "User-Agent": "breakeven-operator"}
        if authorization := await self.authorization():
            headers["Authorization"] = authorization
        try:
            response = await self._client.call_api(
                method, url, headers, body, _request_timeout=_TIMEOUT_SECONDS
            )
            data = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or "it timed out"
            raise ApiError(0, f"no answer from {self.credentials.host}: {cause}") from None
        if response.status == 401:
            await self.log_in()
        if response.status >= 400:
            raise ApiError(response.status, _message_in(data))
        return msgspec.json.decode(data, type=Object)


def _has_kubeconfig() -> bool:
    """It wins over a pod's service account, as for kubectl: people also work inside pods."""
    return "KUBECONFIG" in os.environ or Path(config.KUBE_CONFIG_DEFAULT_LOCATION).exists()


def _message_in(reply: bytes) -> str:
    try:
        return str(json.loads(reply)["message"])
    except (ValueError, KeyError, TypeError):
        return reply[:200].decode(errors="replace").strip()
