"""What every benchmark shares: the device, a cache of tensors, and a file that gets each result as it comes."""

import json
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..cli.bench.call_options import Unavailable
from ..cli.bench.tables import markdown_table

Row = dict[str, Any]  # Lists in it are for the JSON only. "kernels" is printed below the table.
CONTEXT = ("table", "device", "geforce")  # the keys that all the rows of a table share
SHOWN_KERNELS = 12


@dataclass
class Session:
    device: torch.device
    geforce: bool
    cache: Path
    results: Path
    failed: bool = False

    def __post_init__(self) -> None:
        self.results.parent.mkdir(parents=True, exist_ok=True)
        self.results.touch()

    @property
    def on_gpu(self) -> bool:
        """Without a GPU every benchmark runs at a toy size, which only shows that it works."""
        return self.device.type == "cuda"

    def cached(self, name: str, make: Callable[[], Tensor]) -> Tensor:
        """Of several processes that want the same tensor, one makes it and the others wait."""
        path = self.cache / f"{name}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                save_file({"tensor": make().contiguous()}, f"{path}.part")
                Path(f"{path}.part").replace(path)
        return load_file(path, str(self.device))["tensor"]

    def command(self, *arguments: str, results: Path | None = None) -> list[str]:
        """The command line of another benchmark that shares this cache."""
        shared = [f"--cache={self.cache}", f"--json={results or self.results}"]
        return [sys.executable, str(Path(__file__).with_name("run")), *shared, *arguments]

    @contextmanager
    def table(self, name: str, note: str = "") -> Iterator["Table"]:
        table, start = Table(self, name), time.perf_counter()
        try:
            yield table
        finally:
            if table.rows:
                print(f"\n{table_text(table.rows)}\n{note} ({time.perf_counter() - start:.0f} s)", flush=True)


class Table:
    def __init__(self, session: Session, name: str) -> None:
        self._session, self.rows = session, list[Row]()
        device = torch.cuda.get_device_name() if session.on_gpu else "CPU"
        self._context = {"table": name, "device": device, "geforce": session.geforce}

    def add(self, **fields: Any) -> None:
        self.rows.append(self._context | {key: value for key, value in fields.items() if value is not None})
        self._session.failed |= "failure" in self.rows[-1]
        with self._session.results.open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.rows[-1]) + "\n")

    @contextmanager
    def guard(self, **labels: Any) -> Iterator[None]:
        """An error inside becomes a row with its reason, and the benchmark goes on."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, Unavailable):
                traceback.print_exc()
            self.add(**labels, failure=" ".join(f"{type(error).__name__}: {error}".split())[:300])

    @contextmanager
    def row(self, **labels: Any) -> Iterator[Row]:
        """Gives a dict to fill with figures."""
        figures: Row = {}
        with self.guard(**labels):
            yield figures
            self.add(**labels, **figures)


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]


def table_text(rows: Sequence[Row]) -> str:
    first, measured = rows[0], [row for row in rows if "failure" not in row]
    keys = (key for row in measured for key, value in row.items() if not isinstance(value, list | dict))
    columns = [key for key in dict.fromkeys(keys) if key not in CONTEXT]
    lines = [f"{first['table']}: {first['device']}{', as a GeForce card' * first['geforce']}"]
    if measured:
        lines += [markdown_table(columns, [[_cell(row.get(key, "")) for key in columns] for row in measured])]
    for row in rows:
        labels = " ".join(v for key, v in row.items() if isinstance(v, str) and key not in (*CONTEXT, "failure"))
        if "failure" in row:
            lines += [f"- FAILED {labels}: {row['failure']}"]
        elif kernels := row.get("kernels"):
            longest = sorted(kernels, key=kernels.get, reverse=True)[:SHOWN_KERNELS]
            lines += [f"- {labels}: {', '.join(f'{name} {kernels[name]:.2f}' for name in longest)}"]
    return "\n".join(lines)


def _cell(value: object) -> str:
    return f"{value:.{3 if abs(value) < 10 else 2}f}" if isinstance(value, float) else str(value)
