import pytest

from tests import web
from tests.support import Place


@pytest.fixture(params=["local", "s3", "azure"])
def place(request, tmp_path):
    """An empty folder on each kind of store. The tests of storage itself also run on Azure."""
    if request.param == "local":
        return Place(str(tmp_path), None)
    return request.getfixturevalue(request.param)


@pytest.fixture
def site(tmp_path):
    with web.Site(tmp_path / "www") as site:
        yield site


@pytest.fixture
def hub(tmp_path, site, monkeypatch):
    """An empty hub, to which the hub's client is pointed. Its large files are on `site`."""
    from huggingface_hub import constants

    monkeypatch.delenv("HF_TOKEN", raising=False)
    with web.Hub(tmp_path / "hub", site) as hub:
        for name, value in web.hub_settings(hub.url).items():
            monkeypatch.setattr(constants, name, value)
        yield hub
