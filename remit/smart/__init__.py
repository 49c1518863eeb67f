"""Tools with which an agent writes and runs cards of its own."""

from remit.smart.toolset import Smart

__all__ = ["Smart"]
