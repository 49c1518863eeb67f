"""Spaces out Python's garbage collections while many runs or branches are live.

A live run's objects are no garbage. Yet with the usual thresholds each of them is walked by two young collections, and
then by every full one, which stops the loop meanwhile.
"""

import gc
import sys

USUAL, WORKING, CROWDED = range(3)
MANY = 64
"""From this many runs, or branches of one group, the load is `WORKING`."""
# In a crowd most young objects survive, so each collection is kept to a few milliseconds.
_THRESHOLDS = [(2_000 if sys.version_info >= (3, 13) else 700, 10, 10), (50_000, 20, 10), (5_000, 1, 250)]
_loads: dict[object, int] = {}


def space_collections(source: object, load: int) -> None:
    """The busiest system or group of branches decides. A program that has set thresholds of its own keeps them."""
    if load == USUAL:
        _loads.pop(source, None)
    else:
        _loads[source] = load
    if gc.get_threshold() in _THRESHOLDS:
        gc.set_threshold(*_THRESHOLDS[max(list(_loads.values()), default=USUAL)])
