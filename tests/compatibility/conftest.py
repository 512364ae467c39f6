import pytest
from samples import lay_out


@pytest.fixture(scope="session")
def samples_folder(tmp_path_factory):
    return lay_out(tmp_path_factory.mktemp("compatibility") / "samples")


@pytest.fixture
def in_samples(samples_folder, monkeypatch):
    monkeypatch.chdir(samples_folder)
