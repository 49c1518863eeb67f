"""Definitions, their actors, and the tasks that work on contracts."""
