"""Runs in this process: admission, life cycle, conversations, waking and handles."""
