import pytest

from remit.actors.journal.memory import MemoryStore
from tests.journal.suite import StoreSuite


class TestMemoryStore(StoreSuite):
    @pytest.fixture
    async def store(self):
        store = MemoryStore()
        await store.open()
        yield store
        await store.close()
