"""Reads and edits the two formats in which ComfyUI saves a workflow: the UI's and the API's."""
