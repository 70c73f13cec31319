import functools

import pytest

from pymlxc.model import load_model
from support import tiny


@pytest.fixture(scope="session")
def pack(tmp_path_factory):
    """The folder of an architecture's tiny model, which tests must not change."""
    return functools.cache(
        lambda name="llama": tiny.make_model(tmp_path_factory.mktemp(name), name)
    )


@pytest.fixture
def model(pack):
    return load_model(pack())


@pytest.fixture(params=tiny.ARCHITECTURES)
def any_model(request, pack):
    return load_model(pack(request.param))
