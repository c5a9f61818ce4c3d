import json
import socket

from breakeven_cli.work.status import _explain
from breakeven_core.diagnosis import Diagnosis, Hits
from tests.support.up import breakeven

STATUS = {
    "replicas": 2,
    "readyReplicas": 1,
    "fromALaterRelease": True,
    "caching": {
        "enabled": False,
        "recommended": False,
        "reason": "BelowBreakEven",
        "message": "too few [bold]hits",
        "hitRate": 0.004,
        "tax": 0.028,
        "breakEvenHitRate": 0.091,
        "lastTransitionTime": "2027-01-02T10:00:00Z",
    },
}


def test_it_shows_a_clusters_models_through_kubectl(tmp_path):
    items = [
        {"metadata": {"namespace": "search", "name": "chat"}, "status": STATUS},
        {"metadata": {"namespace": "search", "name": "new"}},
    ]
    kubectl = tmp_path / "kubectl"
    kubectl.write_text(f"#!/bin/sh\necho '{json.dumps({'items': items})}'\n")
    kubectl.chmod(0o755)
    lines = breakeven("status", "--cluster", PATH=str(tmp_path)).stdout.splitlines()
    rows = [" ".join(line.split()) for line in lines]
    assert "search/chat 1/2 off 0.40% 2.8% 9.1% BelowBreakEven" in rows
    assert "search/new 0/0" in rows
    assert "search/chat: too few [bold]hits" in rows


def test_traffic_without_reuse_is_not_split_into_causes():
    diagnosis = Diagnosis()
    diagnosis.add(1000, Hits(0, 0, 0, 0), [], "evicted")
    assert _explain(diagnosis.misses()) == ["0.0% of prompt tokens repeat earlier ones"]


def test_with_nothing_running_it_says_what_to_start():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = breakeven("status", "--port", closed.getsockname()[1])
    assert result.returncode == 1
    assert result.stderr.startswith("error: no answer from http://127.0.0.1:")
    assert "start `breakeven up`" in result.stderr
