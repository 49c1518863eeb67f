"""The same topologies on many machines: pools of workers, and actors that are pinned to one."""
