"""A cluster over NATS JetStream. Only `settings` may be imported without the extra."""
