"""Modules that treat each token by itself run their own `forward` on a piece of the tokens at a time."""

from dataclasses import dataclass

from torch import Tensor

from .calls import Piece
from .split import Job, Split, as_rows, joined_in_place, once, sliced
from .weights import stand_in, with_ready_weights


@dataclass(frozen=True, eq=False)
class ByTokens(Split):
    """An MLP, or attention to a context that is short."""

    context_layers: tuple[str, ...] = ()  # those that see only the context, and so run once

    def run(self, job: Job) -> Tensor:
        x, arguments = self.main_input(job.arguments), job.arguments
        if len(arguments) == 1:
            arguments = dict.fromkeys(arguments, as_rows(x))
        rows, tokens = self.main_input(arguments), self.tokens(arguments)
        constants = {name: layer for name, layer in job.module.named_children() if name in self.context_layers}
        module = with_ready_weights(job.module, x, skip=constants)
        module = stand_in(module, **{name: once(layer) for name, layer in constants.items()})
        module._modules = {name: layer for name, layer in module._modules.items() if name not in constants}

        def compute(piece: slice) -> Tensor:
            return module.forward(**sliced(arguments, self.token_axes, piece) | job.options_for(Piece(q_len=tokens)))

        return joined_in_place(module, compute, rows, job.piece_tokens).view(*x.shape[:-1], -1)
