"""The migration from format 1."""
