"""Serves the pack's files where ComfyUI cannot: it answers 404 for a folder with a space or an accent in its name."""

import re
from pathlib import Path
from urllib.parse import quote

from aiohttp import web

from ...patches.environment import PACK


def serve_if_needed(routes: web.RouteTableDef) -> None:
    if quote(PACK.name) != PACK.name:
        _serve(routes, "/extensions", PACK / "web")
        _serve(routes, "/workflow_templates", PACK / "example_workflows")


def _serve(routes: web.RouteTableDef, prefix: str, folder: Path) -> None:
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*.*")}

    async def send(request: web.Request) -> web.FileResponse:
        return web.FileResponse(files[request.match_info["file"]])

    routes.get(f"{prefix}/{{pack:{_pattern(PACK.name)}}}/{{file:{'|'.join(map(re.escape, files))}}}")(send)


def _pattern(text: str) -> str:
    """aiohttp compares a route's plain text, quoted, with the unquoted request. A pattern is left as it is."""
    return "".join(f"\\U{ord(character):08x}" for character in text)
