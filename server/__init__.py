"""The server package: HTTP routes, wire formats, chat templates, the command line and metrics."""
