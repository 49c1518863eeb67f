"""The LLM actor."""
