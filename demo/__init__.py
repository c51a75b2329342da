"""The toy video model: its definition, weights and training script. It needs no ComfyUI."""
