import pytest

from support.fixtures import layout  # noqa: F401
from support.tiny import make_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("loop-model"), tokenizer=False)
