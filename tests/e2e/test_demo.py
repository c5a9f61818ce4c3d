"""What `make run` runs, on the real model."""

from breakeven_cli.work.demo import DEFAULT_MANIFEST
from tests.support.models import tiny_model
from tests.support.up import breakeven, manifest


def test_the_demo_turns_caching_off_and_then_on_with_no_failed_request():
    result = breakeven("demo")
    assert result.returncode == 0, result.stdout + result.stderr
    events = ["Caching turned off", "Caching turned on", "none failed", f"up -f {DEFAULT_MANIFEST}"]
    places = [result.stdout.index(event) for event in events]
    assert places == sorted(places)
    assert "\x1b" not in result.stdout


def test_the_demo_refuses_a_window_that_nobody_would_wait_for(tmp_path):
    result = breakeven("demo", "-f", manifest(tmp_path, m={"model": "org/model"}))
    assert result.returncode == 1
    assert "needs spec.caching.window and minDwell of 30s or less" in result.stderr


def test_the_demo_fails_if_a_request_does(tmp_path):
    spec = {
        "model": str(tiny_model("llama", tmp_path / "model")),
        "caching": {"window": "5s", "minDwell": "5s"},
        "engine": {"maxModelLen": 32},
    }
    result = breakeven("demo", "-f", manifest(tmp_path, m=spec))
    assert result.returncode == 1
    assert "requests failed; the first: status 400" in result.stderr.splitlines()[-1]
