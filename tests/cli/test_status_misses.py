import json

from breakeven_core.diagnosis import Diagnosis, Hits
from breakeven_core.protocol import Flaw
from tests.cli.test_status import STATUS
from tests.support.up import breakeven


def test_status_says_where_the_reuse_went_and_what_to_fix(tmp_path):
    diagnosis = Diagnosis()
    flaws = [Flaw("OtherTenant", "", 50), Flaw("ReorderedTools", "tools", 200)]
    for _ in range(5):
        diagnosis.add(1000, Hits(600, 600, 500, 450), flaws, "other_engine")
    caching = {**STATUS["caching"], "misses": diagnosis.misses().model_dump()}
    caching["sizeAdvice"] = {
        "hostCacheSize": "64Gi",
        "hitRate": 0.6,
        "currentHitRate": 0.5,
        "message": "64Gi would help",
    }
    items = [{"metadata": {"namespace": "a", "name": "b"}, "status": {"caching": caching}}]
    kubectl = tmp_path / "kubectl"
    kubectl.write_text(f"#!/bin/sh\necho '{json.dumps({'items': items})}'\n")
    kubectl.chmod(0o755)

    *_, reuse, tenants, fault, size = breakeven(
        "status", "--cluster", PATH=str(tmp_path)
    ).stdout.splitlines()
    assert reuse == (
        "a/b: 60.0% of prompt tokens repeat earlier ones: "
        "45.0% delivered, 10.0% evicted, 5.0% sent to another engine"
    )
    assert tenants.startswith("a/b: 5.0% more repeat only another tenant's")
    assert fault.startswith("a/b: 20.0% more are lost at tools") and "sort the tools" in fault
    assert size == "a/b: 64Gi would help (set engine.hostCacheSize: 64Gi)"
