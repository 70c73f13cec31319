import dataclasses
import random
import struct
import tracemalloc

import numpy as np
import pytest

import pymlxc as mlx

KEY, VALUE = [1.0, -2.0, 0.5, 63.5], [0.25, 0.0, -0.25, 63.5]
SNAPSHOT = mlx.KVSnapshot(
    architecture="llama",
    tokens=[5, 6],
    generated=[6],
    token_offset=2,
    num_layers=1,
    num_heads=1,
    seq_len=2,
    head_dim=2,
    num_query_heads=3,
    logit_shape=[1, 1, 2],
    logits=[0.5, -1.5],
    layers=[mlx.KVLayerSnapshot(0, 0, [mlx.KVHeadSnapshot(np.float32(KEY), np.float32(VALUE))])],
)


def go_bytes(version, tensors=None):
    """SNAPSHOT in go-mlx's layout, written out field by field."""
    encoding = struct.pack("<I", 0) if version >= 3 else b""
    plain = b"".join(encoding + struct.pack("<I4f", 4, *values) for values in (KEY, VALUE))
    fields = [
        (1, b"MLXKV001" + struct.pack("<II", version, 5) + b"llama"),
        (1, struct.pack("<5I", 1, 1, 2, 2, 3)),
        (2, struct.pack("<I", 2)),
        (1, struct.pack("<I2i", 2, 5, 6)),
        (2, struct.pack("<Ii", 1, 6)),
        (1, struct.pack("<IiiI", 1, 0, 0, 1) + (tensors or plain)),
        (2, struct.pack("<I3iI2f", 3, 1, 1, 2, 2, 0.5, -1.5)),
    ]
    return b"".join(data for since, data in fields if version >= since)


def parsed(data):
    snapshot = mlx.KVSnapshot()
    snapshot.unmarshal_binary(data)
    return snapshot


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_version_has_gos_bytes(version):
    snapshot = dataclasses.replace(SNAPSHOT, version=version)
    assert snapshot.marshal_binary() == go_bytes(version)
    if version == 1:
        snapshot = dataclasses.replace(snapshot, generated=[], logit_shape=[], logits=[])
    assert parsed(go_bytes(version) + b"trailing") == snapshot


def test_zero_stands_for_the_newest_version_and_the_token_count():
    assert dataclasses.replace(SNAPSHOT, version=0, token_offset=0).marshal_binary() == go_bytes(3)


def test_q8_has_gos_bytes_and_forces_version_3(tmp_path):
    options = mlx.KVSnapshotSaveOptions(mlx.KV_SNAPSHOT_ENCODING_Q8)
    dataclasses.replace(SNAPSHOT, version=2).save_with_options(tmp_path / "kv", options)
    codes = ([2, -4, 1, 127], [1, 0, -1, 127])
    tensors = b"".join(struct.pack("<IIf4b", 1, 4, 0.5, *values) for values in codes)
    assert (tmp_path / "kv").read_bytes() == go_bytes(3, tensors)
    assert (tmp_path / "kv").stat().st_mode & 0o777 == 0o600
    head, found = mlx.load_kv_snapshot(tmp_path / "kv").head(0, 0)
    assert (found, head.key.tolist(), head.value.tolist()) == (True, KEY, [0.5, 0, -0.5, 63.5])


def test_q8_keeps_zeros_and_values_that_are_not_finite(tmp_path):
    snapshot = SNAPSHOT.clone()
    snapshot.layers[0].heads[0] = mlx.KVHeadSnapshot([0.0] * 4, [np.nan, np.inf, 0.125, 3.0])
    snapshot.save(tmp_path / "kv", "q8")
    assert mlx.load_kv_snapshot(tmp_path / "kv") == snapshot != SNAPSHOT


def test_heads_and_clones_are_copies():
    SNAPSHOT.head(0, 0)[0].key[:] = 9
    SNAPSHOT.clone().layers[0].heads[0].key[:] = 9
    assert SNAPSHOT.layers[0].heads[0].key.tolist() == KEY
    assert [SNAPSHOT.head(*place)[1] for place in ((1, 0), (0, 1), (0, -1))] == [False] * 3


def test_a_failed_save_keeps_the_old_file(tmp_path):
    SNAPSHOT.save(tmp_path / "kv")
    with pytest.raises(ValueError, match="32 bits"):
        dataclasses.replace(SNAPSHOT, logit_shape=[2**40]).save(tmp_path / "kv")
    with pytest.raises(ValueError, match="'q4'"):
        SNAPSHOT.save(tmp_path / "kv", "q4")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [go_bytes(3)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a KV snapshot"),
        (b"MLXKV002" + go_bytes(3)[8:], "not a KV snapshot"),
        (go_bytes(4), "version 4"),
        (go_bytes(3, struct.pack("<II", 2, 0)), "unknown encoding 2"),
        (go_bytes(3, struct.pack("<II", 0, 2**32 - 1)), "needs 17,179,869,180 bytes"),
        (go_bytes(3, struct.pack("<IIf", 1, 0, np.nan)), "Q8 scale"),
    ],
)
def test_bad_files_are_refused_with_their_name(data, message, tmp_path):
    (tmp_path / "kv").write_bytes(data)
    with pytest.raises(ValueError, match=message) as caught:
        mlx.load_kv_snapshot(tmp_path / "kv")
    assert str(tmp_path / "kv") in str(caught.value)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_truncation_is_an_error(version):
    data = go_bytes(version)
    for length in range(8, len(data)):
        with pytest.raises(ValueError, match="truncated"):
            parsed(data[:length])


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        # Counts are dense in the header.
        place = rng.randrange(8, min(len(data), rng.choice([130, len(data)])))
        count = rng.choice([0, 1, 2, 3, 4096, 65536, 2**24, 2**31, 2**32 - 1, rng.getrandbits(32)])
        data[place : place + rng.choice([0, 1, 4, 4, 4])] = count.to_bytes(4, "little")
    return bytes(data)


def test_fuzzed_files_load_or_raise_within_little_memory(tmp_path):
    SNAPSHOT.save(tmp_path / "kv", "q8")
    seeds, rng = [*map(go_bytes, (1, 2, 3)), (tmp_path / "kv").read_bytes()], random.Random(0)
    outcomes = {"loaded": 0, "refused": 0}
    tracemalloc.start()
    try:
        for _ in range(1000):
            (tmp_path / "kv").write_bytes(mutated(rng.choice(seeds), rng))
            try:
                mlx.load_kv_snapshot(tmp_path / "kv")
                outcomes["loaded"] += 1
            except ValueError:
                outcomes["refused"] += 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20
    assert min(outcomes.values()) > 100


def test_fuzzed_snapshots_restore_or_raise(pack):
    model, rng, restored = mlx.load_model(pack("gemma3")), random.Random(1), 0
    data = model.capture_kv([5, 6, 7, 8, 9]).marshal_binary()
    for _ in range(400):
        try:
            session = model.new_session_from_kv(parsed(mutated(data, rng)))
        except ValueError:
            continue
        session.append([5])
        assert session.logits().shape == (288,)
        restored += 1
    assert 10 < restored < 390


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    mlx.KVSnapshot(tokens=[5]).save("~/state.kv")
    assert (tmp_path / "home" / "state.kv").exists()
    assert mlx.load_kv_snapshot("~/state.kv").tokens == [5]
