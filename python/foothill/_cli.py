"""The `foothill` command."""

import argparse
import importlib.metadata
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from foothill import _startup


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _fail(f"{message} (see {self.prog} --help)")


def _fail(message: str) -> NoReturn:
    print(f"foothill: error: {' '.join(message.splitlines())}", file=sys.stderr)
    sys.exit(2)


def _load_device() -> None:
    """Registers the device. A bad setting, or a dormant Foothill, is the user's to mend."""
    try:
        _startup.require("npu")
    except (ImportError, RuntimeError) as error:
        # PyTorch wraps whatever an entry point raises.
        _fail(str(error.__cause__ or error))


def _demo(arguments: argparse.Namespace) -> int | None:
    _load_device()
    from foothill import _demo

    return _demo.main()


def _bench(arguments: argparse.Namespace) -> int | None:
    _load_device()
    from foothill import _bench

    try:
        return _bench.main(arguments.words, arguments.rounds, arguments.json, arguments.chart)
    except (OSError, _bench.UsageError) as error:
        _fail(str(error))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="foothill",
        description="Runs programs written for Ascend NPUs, unchanged, on an ordinary CPU.",
    )
    version = importlib.metadata.version("foothill")
    parser.add_argument("--version", action="version", version=f"foothill {version}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "run a quantised feed-forward layer on npu, and print its error and speed"
    commands.add_parser("demo", help=summary, description=summary).set_defaults(run=_demo)

    summary = "time each kernel beside its fastest peer, and against this machine's ceiling"
    bench = commands.add_parser("bench", help=summary, description=summary)
    bench.add_argument(
        "words", nargs="*", metavar="WORD", help="only cases whose name has all of these"
    )
    bench.add_argument(
        "--rounds", type=int, default=7, metavar="N", help="timings of each (default 7)"
    )
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    bench.add_argument("--chart", type=Path, metavar="FILE", help="also draw the speed-ups as SVG")
    bench.set_defaults(run=_bench)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status = arguments.run(arguments) or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would flush again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
