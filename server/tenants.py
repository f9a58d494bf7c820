"""Identifies tenants by API key. Tenants share no cache, draft history or stored response."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from hashlib import sha256
from typing import Any

from formwork.engine.request import Request


def presented_keys(headers: Mapping[str, str]) -> set[bytes]:
    """The keys in a request's `Authorization: Bearer` and `x-api-key` headers."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    # Headers are decoded as Latin-1, so this gives back the bytes that were sent.
    return {key.encode("latin-1") for key in keys if key}


def tenant_of(keys: Iterable[bytes]) -> str:
    """A digest that names the tenant, so that no key travels further. Callers without a key are tenant ""."""
    joined = b"\n".join(sorted(keys))
    return sha256(joined).hexdigest() if joined else ""


def end_user(body: Mapping[str, Any]) -> str:
    """The user that a request's body names, in any of the APIs' fields, or "" for none."""
    metadata = body.get("metadata")
    names = [body.get("user"), body.get("safety_identifier")]
    names.append(metadata.get("user_id") if isinstance(metadata, dict) else None)
    distinct = sorted({str(name) for name in names if name not in (None, "")})
    return sha256(ascii(distinct).encode()).hexdigest() if distinct else ""


def for_tenant(request: Request, tenant: str) -> Request:
    """Returns the request with its tenant added to its cache salt.

    No tenant has a colon, so no salt can forge one.
    """
    return replace(request, cache_salt=f"{tenant}:{request.cache_salt}")
