"""Remit: agents and workflows as supervised actors that exchange typed contracts.

The public names are listed in `__init__.pyi`. Each is imported on first use, so a program pays only for what it uses.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
