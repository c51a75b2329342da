"""winnow migrate: converts the attention nodes of other packs in saved workflows."""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...migration import Migration, migrate_workflow, parse_aliases
from .files import check_destinations, destinations, read_workflow, write_whole

Convert = Callable[[Any], Migration]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        metavar="IN",
        type=Path,
        nargs="+",
        help="a workflow's JSON, UI or API; a PNG, WebP, MP4 or WebM that holds one; or a folder of those",
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT",
        type=Path,
        help="write the JSON here, not to standard output. For several files or a folder, this is a folder",
    )
    parser.add_argument("--core", action="store_true", help="convert ComfyUI's own attention nodes too")
    parser.add_argument(
        "--alias", metavar="OLD=KNOWN", action="append", default=[], help="read a renamed or forked node as a known one"
    )


def run(args: argparse.Namespace) -> None:
    convert = functools.partial(migrate_workflow, aliases=parse_aliases("\n".join(args.alias)), core=args.core)
    source, *others = args.inputs
    if others or source.is_dir() or (args.output is not None and args.output.is_dir()):
        _convert_many(args.inputs, args.output, convert)
        return
    if args.output is not None:
        check_destinations({source: args.output})
    done = _converted(source, convert)
    if args.output is None:
        sys.stdout.write(_text(done))
    else:
        write_whole(args.output, _text(done))
    print(*done.notes, _summary(done), sep="\n", file=sys.stderr)


def _convert_many(inputs: list[Path], folder: Path | None, convert: Convert) -> None:
    """Writes the workflows in which something was converted. A bad file does not stop the others."""
    if folder is None:
        raise ValueError("Several workflows cannot go to standard output. Name a folder for them, as in -o converted.")
    targets = destinations(inputs, folder)
    check_destinations(targets)
    written = failed = 0
    for source, target in targets.items():
        try:
            done = _converted(source, convert)
            if done.changed:
                write_whole(target, _text(done), make_folder=True)
                written += 1
        except ValueError as error:
            print(error, file=sys.stderr)
            failed += 1
        else:
            print(f"{source}: {_summary(done)}", *done.notes, sep="\n  ", file=sys.stderr)
    print(f"Wrote {written} of {len(targets)} files to {folder}.", file=sys.stderr)
    if failed:
        raise ValueError(f"{failed} could not be read or written. The lines above say why.")


def _converted(source: Path, convert: Convert) -> Migration:
    try:
        return convert(read_workflow(source))
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _text(done: Migration) -> str:
    return json.dumps(done.workflow, indent=2) + "\n"


def _summary(done: Migration) -> str:
    left = f" Could not convert {done.left}." if done.left else ""
    return f"Converted {done.changed} node{'s' * (done.changed != 1)}.{left}"
