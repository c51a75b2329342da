"""The ComfyUI nodes, each a schema and one call, and the server's routes.

A node imports `patches.install` only when it runs: that brings the kernels, which would slow every start of ComfyUI.
"""

from comfy_api.latest import ComfyExtension, io

from .attention import WinnowAttention
from .capture import WinnowCapture
from .compare import WinnowCompare
from .demo import WinnowDemoDecode, WinnowDemoModel
from .emphasis import WinnowEmphasis
from .report import WinnowReport


class WinnowExtension(ComfyExtension):
    async def on_load(self) -> None:
        try:
            from server import PromptServer  # type: ignore[import-not-found]

            server = PromptServer.instance
        except (ImportError, AttributeError):  # a program may load the nodes with no web server
            return
        from .server.routes import serve

        serve(server)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            WinnowAttention,
            WinnowReport,
            WinnowCompare,
            WinnowEmphasis,
            WinnowCapture,
            WinnowDemoModel,
            WinnowDemoDecode,
        ]
