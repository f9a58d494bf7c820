"""Helpers for the product's own API clients: the library, `batch`, `extract` and `bench`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import httpx

CHAT = "/v1/chat/completions"


def strict_format(name: str, schema: Any) -> dict[str, Any]:
    """Builds a Chat request's `response_format` for a strict JSON schema."""
    return {"type": "json_schema", "json_schema": {"name": name, "strict": True, "schema": schema}}


def server_root(url: str) -> str:
    """Returns a server's root URL from a pasted address, with or without a scheme, `/v1` or Chat's path."""
    root = url.strip().rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    return root if "://" in root else f"http://{root}"


def authorization(api_key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


def http_client(base_url: str, api_key: str | None, timeout_seconds: float) -> "httpx.AsyncClient":
    """Makes an HTTP client that has no limit on connections and takes no proxy from the environment."""
    # Here, since every command imports this module, and few send requests.
    import httpx

    return httpx.AsyncClient(
        base_url=base_url,
        headers=authorization(api_key) | {"Content-Type": "application/json"},
        timeout=httpx.Timeout(timeout_seconds, connect=10),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        trust_env=False,
    )
