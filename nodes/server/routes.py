"""What the browser asks of the server. Each route takes and gives JSON, and none takes a path."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from aiohttp import web

from ...migration import parse_aliases
from ...migration.parsing import check_size, parse_json
from ...patches.reporting.panels import figures_of, latest_panels
from . import migrate, static, validation


def serve(server: Any) -> None:
    """`server` is ComfyUI's PromptServer."""
    server.routes.post("/winnow/migrate")(_migrate)
    server.routes.post("/winnow/aliases")(_aliases)
    server.routes.post("/winnow/doctor")(_doctor)
    server.routes.get("/winnow/report")(functools.partial(_report, server))
    server.routes.get("/winnow/report/{prompt_id}")(functools.partial(_figures, server))
    server.add_on_prompt_handler(migrate.on_prompt)
    server.add_on_prompt_handler(validation.on_prompt)
    static.serve_if_needed(server.routes)


async def _migrate(request: web.Request) -> web.Response:
    def convert(body: dict[str, Any]) -> dict[str, Any]:
        scope, prefer_named = body.get("convert", "missing"), bool(body.get("prefer_named", True))
        return migrate.convert(body.get("workflow"), _alias_text(body), scope, prefer_named, body.get("prompt"))

    return await _answer(request, convert)


async def _aliases(request: web.Request) -> web.Response:
    return await _answer(request, lambda body: {"aliases": parse_aliases(_alias_text(body))})


async def _doctor(request: web.Request) -> web.Response:
    def examine() -> dict[str, Any]:
        from . import doctor  # it loads Triton, which ComfyUI's start need not wait for

        return doctor.examine()

    return web.json_response(await asyncio.to_thread(examine))


async def _report(server: Any, request: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(latest_panels, server.prompt_queue, request.query.get("workflow")))


async def _figures(server: Any, request: web.Request) -> web.Response:
    found = await asyncio.to_thread(figures_of, server.prompt_queue, request.match_info["prompt_id"])
    if found is None:
        problem = "ComfyUI's history has no prompt with this id. Ask once the prompt has ended."
        return web.json_response({"error": problem}, status=404)
    return web.json_response(found)


async def _answer(request: web.Request, work: Callable[[dict[str, Any]], Any]) -> web.Response:
    """In a thread, so that a large workflow or a slow import does not hold up the server."""

    def respond(data: bytes) -> web.Response:
        if not isinstance(body := parse_json(data), dict):
            raise ValueError("The request's body must be a JSON object.")
        return web.json_response(work(body))

    try:
        check_size(request.content_length or 0)
        return await asyncio.to_thread(respond, await request.read())
    except ValueError as error:
        return web.json_response({"error": str(error)}, status=400)


def _alias_text(body: dict[str, Any]) -> str:
    if not isinstance(text := body.get("aliases") or "", str):
        raise ValueError("aliases must be text, such as MyFork = PathchSageAttentionKJ.")
    return text
