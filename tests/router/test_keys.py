import asyncio

import pytest

from breakeven_core.errors import ConfigError
from breakeven_core.protocol import TRAFFIC_PATH
from breakeven_router.keys import ApiKeys
from tests.router.conftest import document


@pytest.fixture
def folder(tmp_path):
    """Laid out as Kubernetes mounts a Secret."""
    (tmp_path / "..2027").mkdir()
    (tmp_path / "..data").symlink_to("..2027")
    for name in ("red", "blue"):
        (tmp_path / "..2027" / name).write_text(f"{name}-key\n")
        (tmp_path / name).symlink_to(f"..data/{name}")
    return tmp_path


async def status_becomes(router, key, status):
    async with asyncio.timeout(30):
        while (await router.ask("GET", "/v1/models", key=key)).status != status:
            await asyncio.sleep(0.02)


async def test_one_prompt_from_two_tenants_is_neither_predicted_nor_hit(
    start_engines, start_router, folder
):
    router = await start_router(await start_engines(), keys=ApiKeys(folder=folder))
    prompt = document()
    await router.complete(prompt, key="red-key")
    assert (await router.complete(prompt, key="blue-key")).cached_tokens == 0
    assert await router.metric("predicted_cached_tokens_total") == 0
    assert (await router.complete(prompt, key="blue-key")).cached_tokens == 384


async def test_no_cache_salt_reaches_another_tenants_cache(start_engines, start_router, folder):
    [engine] = await start_engines()
    router, prompt = await start_router([engine], keys=ApiKeys(folder=folder)), document()
    await router.complete(prompt, key="red-key")
    for salt in (engine.seen[0].handoff.salt, "red", "red-key"):
        assert (await router.complete(prompt, key="blue-key", cache_salt=salt)).cached_tokens == 0


async def test_router_replicas_give_a_tenant_the_same_cache(start_engines, start_router, folder):
    engines, prompt = await start_engines(), document()
    one, other = [await start_router(engines, keys=ApiKeys(folder=folder)) for _ in range(2)]
    await one.complete(prompt, key="red-key", cache_salt="s")
    assert (await other.complete(prompt, key="red-key", cache_salt="s")).cached_tokens == 384


async def test_with_no_keys_the_clients_salt_goes_on_unchanged(start_engines, start_router):
    [engine] = await start_engines()
    router = await start_router([engine])
    await router.complete("hi")
    await router.complete("hi", cache_salt="mine")
    assert [seen.handoff.salt for seen in engine.seen] == ["", "mine"]


@pytest.mark.parametrize("key", [None, "wrong", "red", "clé"])
async def test_only_probes_and_metrics_need_no_key(start_engines, start_router, folder, key):
    router = await start_router(await start_engines(), keys=ApiKeys("fixed", folder))
    reply = await router.complete("hi", key=key)
    assert (reply.status, reply.json["error"]["code"]) == (401, "invalid_api_key")
    assert (await router.ask("GET", "/v1/models", key=key)).status == 401
    for path in ("/healthz", "/readyz", "/metrics"):
        assert (await router.ask("GET", path, key=key)).status == 200
    assert (await router.complete("hi", key="fixed")).status == 200


@pytest.mark.parametrize("token", [None, "internal"])
async def test_no_tenant_can_read_the_traffic_log(start_engines, start_router, token):
    router = await start_router(await start_engines(), keys=ApiKeys("tenant"), token=token)
    for key in (None, "tenant"):
        assert (await router.ask("GET", TRAFFIC_PATH, key=key)).status == 401


async def test_keys_rotate_without_a_restart(start_engines, start_router, folder, monkeypatch):
    monkeypatch.setattr("breakeven_router.keys._REREAD_SECONDS", 0.02)
    router = await start_router(await start_engines(), keys=ApiKeys(folder=folder))
    (folder / "red").write_bytes(b"\xef\xbb\xbfnew-key \r\n\r\nred-key\r\n")
    await status_becomes(router, "new-key", 200)
    assert (await router.complete("hi", key="red-key")).status == 200

    (folder / "red").write_text("new-key")
    await status_becomes(router, "red-key", 401)
    for name in ("red", "blue"):
        (folder / name).unlink()
    await status_becomes(router, "blue-key", 401)
    assert (await router.complete("hi")).status == 401


def test_a_folder_with_no_usable_key_is_refused_at_the_start(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        ApiKeys(folder=tmp_path / "missing")
    (tmp_path / "red").write_text("# to do\n\n")
    with pytest.raises(ConfigError, match="holds no API key"):
        ApiKeys(folder=tmp_path)
    (tmp_path / "red").write_text("key", encoding="utf-16")
    with pytest.raises(ConfigError, match="not UTF-8"):
        ApiKeys(folder=tmp_path)
