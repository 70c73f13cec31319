import shutil

import pytest


@pytest.fixture
def inside(release, tmp_path, monkeypatch):
    """Work in a copy of the release's folder, whose files name each other by relative paths."""
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "release"))
