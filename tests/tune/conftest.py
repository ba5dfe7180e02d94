import pytest

from trimat_cutlass._products.profiles import profile_of


@pytest.fixture(autouse=True)
def _own_profiles(monkeypatch, tmp_path):
    monkeypatch.setenv("TRIMAT_CACHE_DIR", str(tmp_path / "cache"))
    profile_of.cache_clear()
    yield
    profile_of.cache_clear()
