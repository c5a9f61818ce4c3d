import asyncio
import socket

import pytest

from breakeven_core.errors import ConfigError
from breakeven_router import discovery
from tests.router.conftest import until


@pytest.mark.parametrize(
    "given", ["box:81", "http://box:81", "http://box:81/", "HTTP://box:81/v1/"]
)
def test_an_engine_url_may_be_typed_in_any_usual_way(given):
    assert discovery.engine_url(given) == "http://box:81"


@pytest.mark.parametrize("given", ["", "http://", "http://box:port", "http://me:secret@box"])
def test_a_bad_engine_url_is_refused_without_quoting_a_password(given):
    with pytest.raises(ConfigError) as refusal:
        discovery.engine_url(given)
    assert "secret" not in str(refusal.value)


async def test_engines_follow_dns_and_outlast_its_failures(monkeypatch):
    four, six = socket.AF_INET, socket.AF_INET6
    answers = [
        [(four, "192.0.2.1"), (four, "192.0.2.2"), (six, "2001:db8::1")],
        None,
        [(six, "2001:db8::3")],
    ]

    def resolve(host, port, **_):
        if not answers or (answer := answers.pop(0)) is None:
            raise socket.gaierror("no such name")
        return [(family, 0, 0, "", (address, port)) for family, address in answer]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(discovery, "_RESOLVE_SECONDS", 0.001)
    told = []
    follower = asyncio.create_task(discovery.follow_dns("engines", 81, ["fixed"], told.append))
    await until(lambda: len(told) == 2)
    follower.cancel()
    assert told == [
        ["fixed", "http://192.0.2.1:81", "http://192.0.2.2:81"],
        ["fixed", "http://[2001:db8::3]:81"],
    ]
