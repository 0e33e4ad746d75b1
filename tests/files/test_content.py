import shutil
from unittest.mock import Mock

from mev_wan.files import content
from mev_wan.files.content import first_change, hash_file, hash_model_files, hash_value


def test_a_files_hash_is_the_published_sha256(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    assert hash_file(tmp_path / "a") == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


def test_a_values_hash_ignores_the_order_of_keys_alone():
    assert hash_value({"a": 1, "b": [2, 3]}) == hash_value({"b": [2, 3], "a": 1}) != hash_value({"a": 1, "b": [3, 2]})


def test_a_models_hash_follows_its_bytes_and_not_its_place(tmp_path):
    def hashed(name):
        return hash_model_files(tmp_path / name, (tmp_path / name).iterdir())

    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "weights").write_bytes(bytes(200_000))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert hashed("a") == hashed("b")
    (tmp_path / "b" / "weights").write_bytes(bytes(199_999) + b"\1")
    assert hashed("a") != hashed("b")


def test_a_source_that_is_new_gone_or_different_is_named():
    recorded = {"the model": "1", "the adapter": "2"}
    assert first_change(recorded, dict(recorded)) is None
    assert first_change(recorded, recorded | {"the adapter": "3"}) == "the adapter"
    assert first_change(recorded, {"the model": "1"}) == "the adapter"
    assert first_change(recorded, recorded | {"LoRA 1": "4"}) == "LoRA 1"


def test_a_large_files_hash_outlives_the_process_but_not_a_change(tmp_path, monkeypatch):
    def in_new_process():
        content._hash_version.cache_clear()
        return content.hash_weights(weights)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(content, "_WORTH_KEEPING", 3)
    monkeypatch.setattr(content, "hash_file", reading := Mock(wraps=hash_file))
    (weights := tmp_path / "a").write_bytes(b"abc")
    assert (in_new_process(), in_new_process(), reading.call_count) == (hash_file(weights), hash_file(weights), 1)
    next((tmp_path / "cache").rglob("hashes/*")).write_bytes(b"\xff")
    assert in_new_process() == hash_file(weights)
    weights.write_bytes(b"abd")
    assert in_new_process() == hash_file(weights)
    monkeypatch.setenv("XDG_CACHE_HOME", str(weights))  # where nothing can be written
    assert in_new_process() == hash_file(weights)
