"""Models: one interface, its back ends, and the pool that retries and limits calls."""
