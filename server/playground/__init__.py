"""The playground: static files that use the same routes as any other client."""

import json
from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse, Response

from formwork.grammar.schema.reading import keywords
from formwork.server.documents.reader import SUFFIXES
from formwork.server.media import limits

_FILES = {path.name: path for path in (Path(__file__).parent / "static").iterdir()}
# Not left to `mimetypes`, which follows the machine's settings: a browser runs no mislabelled module.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_CONSTANTS = {
    "KEYWORDS": sorted(keywords.KEYWORDS),
    "HOLD_SCHEMAS": sorted(keywords.ONE_CHILD | keywords.CHILD_LIST),
    "MAP_TO_SCHEMAS": sorted(keywords.CHILD_MAP | {"$defs", "definitions"}),
    "DOCUMENT_SUFFIXES": sorted(SUFFIXES),
    "IMAGE_FORMATS": limits.FORMATS,
    "IMAGE_BYTES": limits.IMAGE_BYTES,
}

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> FileResponse:
    return await asset("index.html")


@router.api_route("/playground/constants.js", methods=["GET", "HEAD"])
async def constants() -> Response:
    """Serves the server's limits and tables as a JavaScript module, for the playground."""
    module = "".join(f"export const {name} = {json.dumps(value)};\n" for name, value in _CONSTANTS.items())
    return Response(module, media_type=_MEDIA_TYPES[".js"], headers=_HEADERS)


@router.api_route("/playground/{name}", methods=["GET", "HEAD"])
async def asset(name: str) -> FileResponse:
    if (path := _FILES.get(name)) is None:
        raise HTTPException(404, "The playground has no such file.")
    return FileResponse(path, media_type=_MEDIA_TYPES.get(path.suffix), headers=_HEADERS)
