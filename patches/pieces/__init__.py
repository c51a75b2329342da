"""`save_vram`: runs a model's largest modules on a few tokens or a few heads at a time.

`saver.py` puts it on a model and checks it. `models.py` says which modules it splits, and how.
"""
