"""From a ComfyUI attention call to a kernel call: layouts, the schedule, routing, installing, the record."""
