"""A real Valkey server from conda-forge, on loopback."""

import contextlib

import redis

from tests.support.kubernetes.processes import Program, eventually, free_ports
from tests.support.kubernetes.tools import from_conda_forge


@contextlib.contextmanager
def valkey(folder, *flags, port=None, password=None):
    """Gives its `Program`, with a `url` and a `client`."""
    port = port or free_ports(1)[0]
    command = [from_conda_forge(["valkey-server=9.1.0"]) / "bin/valkey-server", "--port", port]
    command += ["--bind", "127.0.0.1", "--save", "", "--dir", folder, *flags]
    command += ["--requirepass", password] if password else []
    with Program(folder / "valkey.log", *command) as server:
        server.port, server.url = port, f"redis://127.0.0.1:{port}"
        with redis.Redis.from_url(server.url, password=password) as server.client:
            eventually(server.client.ping, retrying=redis.ConnectionError)
            yield server
