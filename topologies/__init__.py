"""How actors are wired: one file for each pattern, written only with what a user can import."""

from remit.topologies.chain import Chain
from remit.topologies.parallel import Map, Parallel
from remit.topologies.peers import Peers

__all__ = ["Chain", "Map", "Parallel", "Peers"]
