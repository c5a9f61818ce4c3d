"""The wheel, outside the checkout, with and without the `engine` extra."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from breakeven_cli.extras import ENGINE_MODULES
from breakeven_cli.main import COMMANDS
from tests.support.kubernetes.tools import ROOT
from tests.support.tokenizer import byte_tokenizer
from tests.support.up import breakeven, manifest

HEAVY = {"numpy", "aiohttp", "httpx", "rich", "transformers", "huggingface_hub", "kopf"}
# transformers brings safetensors.
ONLY_WITH_THE_EXTRA = {*ENGINE_MODULES, "triton", "hiredis"} - {"safetensors"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    [built] = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(built) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


@pytest.fixture(scope="module")
def python_without_the_extra(wheel, tmp_path_factory):
    """Runs Python with the wheel and our dependencies, but not the checkout or the extra."""
    site = tmp_path_factory.mktemp("dependencies")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if re.split("[-.]", path.name)[0] not in {*ONLY_WITH_THE_EXTRA, "breakeven"}:
            (site / path.name).symlink_to(path)

    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-S", *map(str, arguments)],  # -S leaves out the editable install
            cwd=site,
            env=os.environ | {"PYTHONPATH": f"{wheel}{os.pathsep}{site}"},
            capture_output=True,
            text=True,
            timeout=400,
        )

    return run


def test_the_wheel_holds_every_file_of_every_package(wheel):
    def files(package):
        found = (path for path in package.rglob("*") if "__pycache__" not in path.parts)
        return {path.relative_to(package.parent) for path in found if path.is_file()}

    packages = list(ROOT.glob("*/breakeven_*/"))
    assert len(packages) >= 6
    for package in packages:
        assert files(package) == files(wheel / package.name)


def test_the_check_for_the_extra_knows_all_that_is_in_it():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert {re.match(r"\w+", each)[0] for each in extras["engine"]} == set(ENGINE_MODULES)


def test_all_but_the_engine_can_be_imported_without_the_extra(wheel, python_without_the_extra):
    modules = [
        ".".join(path.relative_to(wheel).with_suffix("").parts)
        for path in wheel.glob("breakeven_*/**/*.py")
        if "breakeven_engine" not in path.parts and not path.stem.startswith("__")
    ]
    result = python_without_the_extra("-c", f"import {', '.join(modules)}")
    assert result.returncode == 0, result.stderr


def test_analyze_writes_its_report_without_the_extra(python_without_the_extra, tmp_path):
    trace, report = tmp_path / "trace.jsonl", tmp_path / "report.html"
    line = {"timestamp": 0, "input_length": 1025, "output_length": 8, "hash_ids": [1, 2, 3]}
    trace.write_text(f"{json.dumps(line)}\n" * 2)
    flags = "--json", f"--report={report}"
    result = python_without_the_extra("-m", "breakeven_cli", "analyze", trace, *flags)
    assert json.loads(result.stdout)["idealHitRate"] == pytest.approx(0.5, abs=0.01)
    assert "<style>" in report.read_text()


@pytest.mark.parametrize("command", ["engine", "up"])
def test_without_the_extra_it_says_what_to_install(command, python_without_the_extra, tmp_path):
    (byte_tokenizer(tmp_path) / "config.json").write_text("{}")
    file = manifest(tmp_path, tiny={"model": str(tmp_path)})
    flag = f"--model={tmp_path}" if command == "engine" else f"--file={file}"
    result = python_without_the_extra("-m", "breakeven_cli", command, "--port=0", flag)
    assert result.returncode == 1
    error = result.stderr.splitlines()[-1]
    assert error.startswith("error: the engine needs torch, ") and "breakeven[engine]" in error


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_imports_nothing_heavy(command):
    result = breakeven(*command.split(), "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = set(re.findall(r"\|\s+(\w+)", result.stderr))
    assert result.stdout.startswith(f"Usage: breakeven {command}")
    assert "typer" in imported
    assert not imported & HEAVY


def test_the_demos_built_in_manifest_is_the_example(wheel):
    built_in = wheel / "breakeven_cli/work/demo.yaml"
    assert built_in.read_text() == (ROOT / "manifests/examples/demo.yaml").read_text()
