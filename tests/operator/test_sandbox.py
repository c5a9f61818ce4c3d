import os

import pytest

from tests.support.kubernetes import sandbox


def test_make_test_cluster_without_root_says_so_and_starts_nothing(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)

    with pytest.raises(SystemExit, match="cannot run a Kubernetes node: it needs root"):
        sandbox.main(["false"])
