from tests.replay.conftest import nats_url, site, store, warm_runs  # noqa: F401
