"""Where the package's public names look for `Cards`, which lives in `remit.card_format.builder`."""

from remit.card_format.builder import Cards

__all__ = ["Cards"]
