import pytest

from support import packs, tiny


@pytest.fixture
def model(tmp_path):
    return tiny.make_model(tmp_path / "model")


@pytest.fixture
def pairs(model):
    return packs.random_pairs(model)


@pytest.fixture
def adapter(tmp_path, pairs):
    """Rank 4 and alpha 8, so its scale is 2."""
    return packs.save_adapter(tmp_path / "adapter", pairs)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def small_chunks(monkeypatch):
    """Make tiny tensors take the many-chunk path that large ones do."""
    monkeypatch.setattr("pymlxc.packs.source._CHUNK_VALUES", 1500)
