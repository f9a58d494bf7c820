"""The application's former place."""

from formwork.server.http.app import create_app

__all__ = ["create_app"]
