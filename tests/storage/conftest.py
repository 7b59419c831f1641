import pytest

from tests.support import Place


@pytest.fixture(params=["local", "s3", "azure"])
def place(request, tmp_path):
    """An empty folder on each kind of store. The tests of storage itself also run on Azure."""
    if request.param == "local":
        return Place(str(tmp_path), None)
    return request.getfixturevalue(request.param)
