"""How every command parses its arguments, reports errors and ends."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from foothill._support import terminal
from foothill._support.machine import UsageError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def execute(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    """Calls the `run` that `parser` finds, with the manners that every command has."""
    try:
        arguments = parser.parse_args(argv)
        status = arguments.run(arguments) or 0
        if sys.stdout is not None:
            sys.stdout.flush()
    except UsageError as error:
        terminal.print_error(str(error), parser.prog)
        sys.exit(2)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would flush again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
