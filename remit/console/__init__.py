"""The terminal: one renderer of events, and the interactive console built on it."""
