import pytest


@pytest.fixture(autouse=True)
def _no_hazard_and_no_stored_kernel(checks, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
