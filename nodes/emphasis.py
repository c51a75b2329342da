"""WinnowEmphasis. Saved workflows hold widget values by position: only ever append an input, and make it optional."""

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..sampling.emphasis import LIMIT, Emphasis


def _bias(name: str, what: str) -> io.Input:
    tooltip = f"How strongly {what} acts. 0.7 doubles its weight in attention, -0.7 halves it, and 0 changes nothing."
    return io.Float.Input(name, default=0.0, min=-LIMIT, max=LIMIT, step=0.05, tooltip=tooltip)


class WinnowEmphasis(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WinnowEmphasis",
            display_name="Winnow Emphasis",
            category="Winnow",
            description="Strengthens or weakens the prompt, the audio or the references, in models that attend to "
            "them together with the picture. It works alone, or before or after Winnow Attention.",
            inputs=[
                io.Model.Input("model", tooltip="The model to steer. It is left unchanged."),
                _bias("text", "the prompt"),
                _bias("audio", "the audio"),
                _bias("reference", "a reference picture or clip"),
            ],
            outputs=[io.Model.Output(tooltip="A clone of the model with this emphasis.")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, **biases: float) -> io.NodeOutput:
        from ..patches.install import emphasise

        return io.NodeOutput(emphasise(model, Emphasis(**biases).checked()))
