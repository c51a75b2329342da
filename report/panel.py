"""A report as the JSON that web/report/view.js draws."""

import base64
import io
from dataclasses import asdict
from typing import Any

from .heatmap import DRAWN_PASSES, HeatMap, heat_maps
from .summary import Report


def report_panel(report: Report) -> dict[str, Any]:
    passes = [
        {
            "title": one.title,
            "summary": one.summary[0].upper() + one.summary[1:],
            "lines": one.lines,
            "maps": [_heat_map(found) for found in heat_maps(one)] if one in report.passes[-DRAWN_PASSES:] else [],
        }
        for one in report.listed
    ]
    return {"answers": [asdict(answer) for answer in report.answers], "passes": passes}


def _heat_map(heat_map: HeatMap) -> dict[str, Any]:
    file = io.BytesIO()
    heat_map.image.save(file, "PNG")
    return {
        "title": heat_map.title,
        "picture": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}",
        "steps": heat_map.image.width,
        "layers": heat_map.image.height,
        "legend": [
            {"label": label, "colours": [f"rgb{end}" for end in ends]} for label, ends in heat_map.legend.items()
        ],
    }
