import functools
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

from tests.support.models import tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A family's name → the folder of its tiny model."""
    return functools.cache(lambda family: tiny_model(family, tmp_path_factory.mktemp(family)))
