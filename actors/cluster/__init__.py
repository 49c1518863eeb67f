"""The same topologies on many machines, over NATS JetStream. Only `settings` may be imported without the extra."""
