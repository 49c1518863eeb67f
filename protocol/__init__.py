"""What is said: frozen messages and the pure rules over them. No I/O and no asyncio."""
