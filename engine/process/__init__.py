"""Runs the engine in a separate process, so that it shares no GIL with the HTTP server."""
