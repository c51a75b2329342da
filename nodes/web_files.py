"""Serves web/ where ComfyUI cannot: it answers 404 for a pack whose folder has a space or an accent in its name."""

import os
import re
from pathlib import Path
from urllib.parse import quote

from aiohttp import web

PACK = Path(os.path.abspath(__file__)).parents[1]


def serve_if_needed(routes: web.RouteTableDef) -> None:
    if quote(PACK.name) == PACK.name:
        return
    files = {file.relative_to(PACK / "web").as_posix(): file for file in (PACK / "web").rglob("*.*")}

    async def send(request: web.Request) -> web.FileResponse:
        return web.FileResponse(files[request.match_info["file"]])

    # aiohttp compares a route's plain text, quoted, with the unquoted request. A pattern is left as it is.
    folder = "".join(f"\\U{ord(character):08x}" for character in PACK.name)
    routes.get(f"/extensions/{{pack:{folder}}}/{{file:{'|'.join(map(re.escape, files))}}}")(send)
