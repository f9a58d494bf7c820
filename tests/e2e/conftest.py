import os

# The clients read these when they are imported. With them, none talks to anything but the test's server.
os.environ.update(
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    OTEL_SDK_DISABLED="true",
)

import pytest


@pytest.fixture
def openai_variables(live_server, monkeypatch):
    """Sets the variables through which each client finds the server by default."""
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
        monkeypatch.setenv(name, f"{live_server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
