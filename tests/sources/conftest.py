import pytest


@pytest.fixture(params=["local", "remote"])
def root(request, tmp_path):
    """The local path or the URL of `tmp_path`."""
    return (
        tmp_path if request.param == "local" else request.getfixturevalue("server").url
    )
