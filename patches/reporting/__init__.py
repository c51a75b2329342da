"""What the report needs from ComfyUI: times and VRAM of a pass, and what a prompt's graph says."""
