"""What the product's own clients of the API share: the library, `batch`, `extract` and `bench`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import httpx

CHAT = "/v1/chat/completions"


def strict_format(name: str, schema: Any) -> dict[str, Any]:
    """A `response_format` for Chat."""
    return {"type": "json_schema", "json_schema": {"name": name, "strict": True, "schema": schema}}


def server_root(url: str) -> str:
    """From an address as people paste it: with or without a scheme, `/v1` or Chat's path."""
    root = url.strip().rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    return root if "://" in root else f"http://{root}"


def authorization(api_key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


def http_client(base_url: str, api_key: str | None, timeout_seconds: float) -> "httpx.AsyncClient":
    """It opens a connection for each request in flight, and takes no proxy from the environment."""
    # Here, since every command imports this module, and few send requests.
    import httpx

    return httpx.AsyncClient(
        base_url=base_url,
        headers=authorization(api_key) | {"Content-Type": "application/json"},
        timeout=httpx.Timeout(timeout_seconds, connect=10),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        trust_env=False,
    )
