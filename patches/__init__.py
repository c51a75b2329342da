"""ComfyUI's adapter for `sampling`: installing the override, reading its calls, and each family's token layout."""
