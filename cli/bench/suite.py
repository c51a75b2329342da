"""The tables of --targets. Its parts run one after another, and one that fails costs only its own figures."""

import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ...kernels.spec.call import Call
from ..host import start_comfyui
from ..progress import say
from . import children, first_run, proxy
from .calls import measure_calls
from .clips import ClipBench
from .contenders import BASELINE, CONTENDERS, DEFAULT_PRESET, Contender, preset
from .failures import reason_for
from .inputs import DTYPES, NAMED, REFERENCE, Input, fit, make_tensors, parse_input
from .long_input import make_long_input
from .options import Options
from .plan_memory import measure_plan_memory
from .results import CallTable, Failure, Table
from .rivals import Unavailable
from .schedule import Steps, dense_steps
from .stages import density_of, measure_stages
from .targets import CLIP_STEPS, SCALED

GAUSSIAN = Input("gaussian", NAMED["h3"]._replace(heads=4))  # for its errors, which do not depend on the heads
ON_GAUSSIAN = (BASELINE, "int8", "fp8")
IN_CLIPS = (BASELINE, "sla", DEFAULT_PRESET, "core", "kitchen-top10")
UNDER_PROXY = (*IN_CLIPS, "int8", "kitchen-int8")


class Suite:
    def __init__(self, options: Options, device: torch.device) -> None:
        self._options, self._device, self._dtypes = options, device, options.dtypes

    def measure(self) -> Iterator[Table]:
        parts: dict[str, Callable[[], Iterator[Table]]] = {
            "calls": self._calls,
            "clips": self._clips,
            "long": self._long,
            "plans": self._plans,
            "stages": self._stages,
            "proxy": self._proxy,
            "first-run": self._first_run,
            "overhead": self._overhead,
        }
        for part in self._options.parts:
            try:
                yield from parts[part]()
            except Exception as error:
                yield Failure(part, reason_for(error, ours=True))

    @cached_property
    def _reference(self) -> tuple[Input, list[Tensor]]:
        source = fit(parse_input(REFERENCE), self._device)
        return source, make_tensors(source, self._device)

    def _tables(
        self, source: Input, tensors: Sequence[Tensor], contenders: Sequence[Contender], rounds: int
    ) -> Iterator[CallTable]:
        for dtype in self._dtypes:
            rows = measure_calls(contenders, [x.to(DTYPES[dtype]) for x in tensors], rounds)
            yield CallTable(source.name, source.shape, source.note, dtype, rows, proxy.is_active())

    def _calls(self) -> Iterator[Table]:
        yield from self._tables(*self._reference, self._options.contenders, self._options.rounds)
        source = fit(GAUSSIAN, self._device)
        yield from self._tables(source, make_tensors(source, self._device), _named(ON_GAUSSIAN), rounds=1)

    def _clips(self) -> Iterator[Table]:
        for dtype in self._dtypes:
            clips = ClipBench(self._device, dtype, self._options.seeds)
            yield clips.measure(_named(IN_CLIPS), Steps(CLIP_STEPS), dense_steps(CLIP_STEPS))

    def _long(self) -> Iterator[Table]:
        source, tensors = make_long_input(self._device)
        q, k, v = (x.transpose(1, 2) for x in tensors)
        try:
            walked = f"walks {density_of(Call(q, k, v, precision='auto', sparsity=preset(DEFAULT_PRESET))):.1%} of it"
        except ValueError:  # its row gives the reason
            walked = "fails on it"
        source = replace(source, note=f"{source.note}; {DEFAULT_PRESET} {walked}")
        yield from self._tables(source, tensors, _named(SCALED), self._options.rounds)

    def _plans(self) -> Iterator[Table]:
        yield measure_plan_memory(self._device)

    def _stages(self, chosen: Collection[str] = tuple(CONTENDERS)) -> Iterator[Table]:
        self._require_gpu()
        dtype = self._dtypes[0]
        yield measure_stages(chosen, [x.to(DTYPES[dtype]) for x in self._reference[1]], dtype, proxy.is_active())

    def _proxy(self) -> Iterator[Table]:
        self._require_gpu()
        if not children.is_child():
            yield from self._in_child("proxy", self._dtypes, proxy.child_environment())
            return
        with proxy.as_geforce():
            yield from self._tables(*self._reference, _named(UNDER_PROXY), self._options.rounds)
            yield from self._stages(UNDER_PROXY)

    def _first_run(self) -> Iterator[Table]:
        for dtype in self._dtypes:  # each in a process of its own, as they share some kernels
            if children.is_child():
                yield first_run.measure_first_run(self._device, dtype)
                continue
            with tempfile.TemporaryDirectory() as cache:
                yield from self._in_child("first-run", [dtype], first_run.environment(cache))

    def _overhead(self) -> Iterator[Table]:
        start_comfyui()
        from .overhead import measure_overhead  # it imports the host

        for dtype in self._dtypes:
            yield measure_overhead(dtype, self._options.rounds)

    def _in_child(self, part: str, dtypes: list[str], environment: dict[str, str]) -> Iterator[Table]:
        say(f"Measuring {part} in a process of its own")
        torch.cuda.empty_cache()
        options = replace(self._options, parts=[part], given_dtypes=dtypes, wan=None)
        return children.receive(options.to_arguments(), environment)

    def _require_gpu(self) -> None:
        if self._device.type != "cuda":
            raise Unavailable("it needs a GPU")


def _named(names: Collection[str]) -> list[Contender]:
    return [contender for name, contender in CONTENDERS.items() if name in names]
