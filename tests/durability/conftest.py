import pytest

from tests.durability.helpers import Shop


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.db"


@pytest.fixture(params=["memory", "sqlite"])
def journal(request, path):
    return path if request.param == "sqlite" else None
