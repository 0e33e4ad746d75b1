import shutil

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
