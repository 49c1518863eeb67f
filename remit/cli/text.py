"""What `remit show` still takes from here. These live in `remit.text`."""

from remit.text import count, harmless, one_line

__all__ = ["count", "harmless", "one_line"]
