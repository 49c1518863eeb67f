"""How actors are wired: one file for each pattern, written only with what a user can import."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
