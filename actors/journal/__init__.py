"""The append-only record of runs and conversations, and its stores."""
