"""Loads the pack with a ComfyUI's own loader, and runs an API workflow with its executor. Nothing listens on a port.

python run_prompt.py COMFYUI BASE_DIRECTORY PACK WORKFLOW_JSON; the last line of output is JSON.
"""

import asyncio
import importlib
import json
import os
import sys


async def main(root, base, pack, workflow):
    sys.path.insert(0, root)
    from comfy.cli_args import args

    args.cpu, args.use_pytorch_cross_attention, args.base_directory = True, True, base
    importlib.import_module("utils")  # ComfyUI's package, before `nodes` puts comfy/utils.py ahead of it
    execution, nodes, server = map(importlib.import_module, ("execution", "nodes", "server"))

    prompt_server = server.PromptServer(asyncio.get_running_loop())
    prompt_server.client_id = None
    assert await nodes.load_custom_node(pack)
    assert await nodes.load_custom_node(os.path.join(root, "comfy_extras", "nodes_images.py"))
    prompt = json.loads(workflow)
    valid, error, outputs, node_errors = await execution.validate_prompt("prompt", prompt, None)
    assert valid and not node_errors, (error, node_errors)
    executor = execution.PromptExecutor(prompt_server, execution.CacheType.CLASSIC, {"ram": 0, "ram_inactive": 0})
    await executor.execute_async(prompt, "prompt", {}, outputs)
    assert executor.success, executor.status_messages[-1]
    version = importlib.import_module("comfyui_version").__version__
    print(json.dumps({"version": version, "outputs": executor.history_result["outputs"]}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
