import pytest

from tests.annotation.scoring.folders import write_joint_folder


@pytest.fixture(scope="session")
def joint_folders(tmp_path_factory):
    return {family: write_joint_folder(tmp_path_factory.mktemp(family), family) for family in ("Siglip", "CLIP")}
