import functools
import os
import subprocess
import sys

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

from tests.support.models import tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A family's name → the folder of its tiny model."""
    return functools.cache(lambda family: tiny_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def templates(tmp_path_factory):
    """Real chat templates, which trl ships as data. Its dependencies are not needed."""
    folder = tmp_path_factory.mktemp("trl")
    install = ["pip", "install", "--quiet", "--no-deps", "--no-compile", f"--target={folder}"]
    subprocess.run([sys.executable, "-m", *install, "trl==1.21.0"], check=True)
    return folder / "trl" / "chat_templates"
