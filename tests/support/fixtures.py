import functools

import pytest

from pymlxc.model import load_model
from pymlxc.models.batch import Layout
from pymlxc.models.decoder import Decoder
from support import tiny
from support.chats import echo_chats, write_jsonl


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


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A current folder with ./model, ./train.jsonl and ./valid.jsonl."""
    tiny.make_model(tmp_path / "model")
    write_jsonl(tmp_path / "train.jsonl", echo_chats(12))
    write_jsonl(tmp_path / "valid.jsonl", echo_chats(4, start=100))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=Layout, ids=lambda layout: layout.name.lower())
def layout(request, monkeypatch):
    """Gives every decoder each layout in turn, with a pack length so that PACKED joins rows."""
    make = Decoder.make_shifted_batch

    def packing(self, rows, pack_length=0, by_row=False):
        return make(self, rows, pack_length or 20, by_row)

    monkeypatch.setattr(Decoder, "layout", property(lambda _: request.param))
    monkeypatch.setattr(Decoder, "make_shifted_batch", packing)
    return request.param
