"""Measurements of Remit. Nothing here is installed."""
