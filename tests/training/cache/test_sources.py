import pytest

from mev_wan.errors import InputError
from mev_wan.training.cache.sources import find_annotations


def test_a_release_s_json_comes_before_its_tables_and_parquet_before_csv(tmp_path):
    assert find_annotations(str(tmp_path)) == tmp_path
    for name in ("metadata/events.csv", "metadata/events.parquet", "annotations/mine.json", "annotations/mev.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
        assert find_annotations(str(tmp_path)) == tmp_path / name
    (tmp_path / "annotations/mev.json").rename(tmp_path / "annotations/yours.json")
    with pytest.raises(InputError, match=r"could be .*mine.json or .*yours.json"):
        find_annotations(str(tmp_path))
