"""The console and the overlay: static pages that use the public API."""

from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse

DIRECTORY = Path(__file__).parent
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'"
)


def create_router() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    asset_names = {file.name for file in DIRECTORY.iterdir() if file.suffix in MEDIA_TYPES.keys() - {".html"}}

    @router.get("/")
    async def get_console() -> FileResponse:
        return _create_response("index.html", f"{CONTENT_SECURITY_POLICY}; frame-ancestors 'none'")

    @router.get("/overlay")
    async def get_overlay() -> FileResponse:
        return _create_response("overlay.html", CONTENT_SECURITY_POLICY)  # Any page may embed it.

    @router.get("/console/{name}")
    async def get_asset(name: str) -> FileResponse:
        if name not in asset_names:
            raise HTTPException(404, "there is no such file")
        return _create_response(name, CONTENT_SECURITY_POLICY)

    return router


def _create_response(name: str, policy: str) -> FileResponse:
    headers = {
        "Content-Security-Policy": policy,
        "Cache-Control": "no-cache",
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
    }
    return FileResponse(DIRECTORY / name, headers=headers, media_type=MEDIA_TYPES[Path(name).suffix])
