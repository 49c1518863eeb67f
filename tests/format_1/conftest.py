import os

import pytest

from benchmarks.nats_servers import NATS_SERVER, Servers


@pytest.fixture(scope="session")
def nats_url(tmp_path_factory):
    if NATS_SERVER is None:
        (pytest.fail if os.environ.get("REMIT_REQUIRE_NATS") else pytest.skip)("nats-server is not installed")
    with Servers(tmp_path_factory.mktemp("nats")) as servers:
        yield servers.url
