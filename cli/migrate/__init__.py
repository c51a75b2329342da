"""winnow migrate: converts the attention nodes of other packs in a saved workflow."""

import argparse
import json
import sys
from pathlib import Path

from ...migration import migrate_workflow, parse_aliases
from .files import check_destination, read_workflow, write_whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input",
        metavar="IN",
        type=Path,
        help="a workflow's JSON, UI or API, or a PNG, WebP, MP4 or WebM that holds one",
    )
    parser.add_argument("-o", "--output", metavar="OUT", type=Path, help="write the JSON here, not to standard output")
    parser.add_argument("--core", action="store_true", help="convert ComfyUI's own attention nodes too")
    parser.add_argument(
        "--alias", metavar="OLD=KNOWN", action="append", default=[], help="read a renamed or forked node as a known one"
    )


def run(args: argparse.Namespace) -> None:
    aliases = parse_aliases("\n".join(args.alias))
    if args.output is not None:
        check_destination(args.output, args.input)
    try:
        done = migrate_workflow(read_workflow(args.input), aliases=aliases, core=args.core)
    except ValueError as error:
        raise ValueError(f"{args.input}: {error}") from None
    text = json.dumps(done.workflow, indent=2) + "\n"
    if args.output is None:
        sys.stdout.write(text)
    else:
        write_whole(args.output, text)
    summary = f"Converted {done.changed} node{'s' * (done.changed != 1)}."
    if done.left:
        summary += f" Could not convert {done.left}."
    print(*done.notes, summary, sep="\n", file=sys.stderr)
