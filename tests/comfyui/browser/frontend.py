"""ComfyUI's real frontend in headless Chromium."""

import contextlib
import json
import os
import re
import shutil
from importlib.util import find_spec
from urllib.parse import unquote, urlsplit

import pytest

from winnow_attention.cli.find_comfyui import PACK

PATIENCE_MS = 120_000
BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome")
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
TOASTS = ".p-toast-message, [data-testid=toast]"
SETTLED = """() => {
    const tracker = window.app?.extensionManager?.workflow.activeWorkflow?.changeTracker;
    return tracker && !(tracker.isLoadingGraph ?? tracker.constructor.isLoadingGraph) && !tracker._restoringState;
}"""


class Frontend:
    def __init__(self, page):
        self.page = page
        self.errors = []  # of ours: the frontend has its own, such as for the templates that are not installed
        self.dialog = page.get_by_role("dialog").filter(has_text="to Winnow?")
        self.sidebar = page.locator(".winnow-sidebar")
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: self._note(f"{error.message} {error.stack}"))
        page.on(
            "console", lambda line: line.type in ("error", "warning") and self._note(f"{line.text} {line.location}")
        )

    def _note(self, text):
        if "winnow" in text.lower():
            self.errors.append(text)

    def until(self, condition):
        self.page.wait_for_function(condition, polling=50)

    def until_stored(self):
        """The frontend stores its tabs from a timer of 512 ms, which fires before a longer one that is set now."""
        self.page.evaluate("new Promise(resolve => setTimeout(resolve, 1000))")

    def reload(self):
        self.until_stored()
        self.page.reload()
        self.until(SETTLED)

    def set(self, settings):
        self.page.evaluate(
            "all => Promise.all(all.map(one => app.extensionManager.setting.set(...one)))",
            [*map(list, settings.items())],
        )

    def command(self, name):
        """Starts it, without waiting for a dialog that it may open."""
        self.page.evaluate("name => void app.extensionManager.command.execute(name)", name)

    def open(self, workflow, name="workflow"):
        """As a dropped file."""
        script = "([text, name]) => app.handleFile(new File([text], name, {type: 'application/json'}))"
        self.page.evaluate(script, [json.dumps(workflow), f"{name}.json"])

    def answer(self, label):
        self.dialog.get_by_role("button", name=label).click()
        self.dialog.wait_for(state="detached")

    def wait_for_type(self, kind):
        self.until(f"""({SETTLED})() && [app.rootGraph, ...app.rootGraph.subgraphs.values()]
            .some(graph => graph.nodes.some(node => (node.type || node.last_serialization?.type) === "{kind}"))""")

    def saved(self):
        return self.page.evaluate("JSON.parse(JSON.stringify(app.rootGraph.serialize()))")

    def missing_nodes(self):
        return self.page.evaluate(
            "app.extensionManager.workflow.activeWorkflow.pendingWarnings?.missingNodeTypes ?? []"
        )

    def migrate_requests(self):
        """A list that grows with each request to migrate."""
        sent = []
        self.page.on("request", lambda request: request.url.endswith("/winnow/migrate") and sent.append(request))
        return sent

    def switch_to_tab(self, name):
        self.page.locator(".workflow-tab").filter(has_text=re.compile(rf"\b{name}\b")).click()
        self.page.mouse.move(1000, 600)  # off the tab, whose preview would cover what is below it
        self.until(f"app.extensionManager.workflow.activeWorkflow.filename === '{name}'")

    def prompt(self):
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def winnow_inputs(self):
        return [node["inputs"] for node in self.prompt().values() if node.get("class_type") == "WinnowAttention"]

    def queue(self):
        """The prompt as the server has it, and its id."""
        with self.page.expect_response("**/api/prompt") as sent:
            self.command("Comfy.QueuePrompt")
        prompt_id = sent.value.json()["prompt_id"]
        queue = self.page.request.get(sent.value.url.replace("/api/prompt", "/queue")).json()
        history = self.page.request.get(sent.value.url.replace("/api/prompt", f"/history/{prompt_id}")).json()
        jobs = [*queue["queue_pending"], *queue["queue_running"], *(done["prompt"] for done in history.values())]
        return next(prompt for _, job_id, prompt, *_ in jobs if job_id == prompt_id), prompt_id

    def show_sidebar(self):
        if not self.sidebar.is_visible():
            self.page.get_by_role("button", name="Winnow", exact=True).first.click()
        self.sidebar.wait_for()

    def hide_sidebar(self):
        if self.sidebar.is_visible():
            self.page.get_by_role("button", name="Winnow", exact=True).first.click()
        self.sidebar.wait_for(state="hidden")

    def toast(self, text):
        return self.page.locator(TOASTS).filter(has_text=text).last

    def clear_toasts(self):
        self.page.evaluate("(app.extensionManager.toast.dismissAll ?? app.extensionManager.toast.removeAll)()")


def _unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def newest_frontend():
    files = PACK / ".venv" / "newest-frontend" / "comfyui_frontend_package" / "static"
    if not files.is_dir():
        _unavailable("The newest frontend is not installed. Run scripts/test, which downloads it.")
    return files


def _serve_frontend(context, address, files):
    """Answers the requests for the frontend's own files from `files`, which spares starting a second server."""

    def send(route):
        file = files / (unquote(urlsplit(route.request.url).path)[1:] or "index.html")
        route.fulfill(path=file) if file.is_file() else route.fallback()

    # A page that did not come over the network needs this for its WebSocket to the server.
    context.grant_permissions(["local-network-access"], origin=address)
    names = "|".join(re.escape(entry.name) for entry in files.iterdir())
    context.route(re.compile(rf"^{re.escape(address)}/($|[?#]|{names})"), send)


@contextlib.contextmanager
def running_frontend(server, files=None, **page_options):
    """`files` is the folder of another frontend than the server's own."""
    program = os.environ.get("WINNOW_BROWSER") or next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None or find_spec("playwright") is None:
        _unavailable("The browser tests need `pip install playwright`, and Chromium on PATH or in WINNOW_BROWSER.")
    from playwright.sync_api import sync_playwright

    server.set_setting("Comfy.TutorialCompleted", True)
    server.set_setting("Comfy.Minimap.Visible", False)  # it is slow to draw without a GPU
    with sync_playwright() as playwright:
        # The browser can reach nothing but the server.
        flags = [*QUIET.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        options = {"viewport": {"width": 1280, "height": 800}, "locale": "en-US", "reduced_motion": "reduce"}
        frontend = Frontend(browser.new_page(**options | page_options))
        address = f"http://127.0.0.1:{server.port}"
        if files:
            _serve_frontend(frontend.page.context, address, files)
        frontend.page.goto(address)
        frontend.until(SETTLED)
        assert frontend.errors == [], "Winnow's scripts did not load. ComfyUI serves none from a folder with a space."
        yield frontend
        browser.close()
