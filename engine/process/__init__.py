"""The engine in a process of its own, where it shares no GIL with HTTP, and the client that stands for it."""
