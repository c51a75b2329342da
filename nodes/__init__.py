"""The ComfyUI nodes. Each is a schema and one call."""

from comfy_api.latest import ComfyExtension, io

from .attention import WinnowAttention
from .capture import WinnowCapture
from .demo import WinnowDemoDecode, WinnowDemoModel
from .emphasis import WinnowEmphasis
from .report import WinnowReport


class WinnowExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [WinnowAttention, WinnowReport, WinnowEmphasis, WinnowCapture, WinnowDemoModel, WinnowDemoDecode]
