"""Modules that treat each token by itself run their own `forward` on a piece of the tokens at a time."""

from dataclasses import dataclass

from torch import Tensor

from .calls import Piece
from .split import Job, Split, as_rows, joined_in_place, once, sliced
from .weights import linear_layers, stand_in, with_ready_weights


@dataclass(frozen=True, eq=False)
class ByTokens(Split):
    """An MLP, or attention to a context that is short."""

    context_layers: tuple[str, ...] = ()  # those that see only the context, and so run once
    held: float = 2  # the most that it holds at once, in outputs of its widest layer

    def fits_whole(self, job: Job) -> bool:
        return len(self._pieces(job, self.main_input(job.arguments))) == 1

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

        return joined_in_place(module, compute, rows, self._pieces(job, rows)).view(*x.shape[:-1], -1)

    def _pieces(self, job: Job, x: Tensor) -> list[slice]:
        width = self.held * max(layer.out_features for layer in linear_layers(job.module))
        return job.slices(x.shape[-2], int(width * x.shape[:-2].numel()))
