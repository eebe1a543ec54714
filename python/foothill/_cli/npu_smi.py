"""`npu-smi` for the emulated devices, each a card with one chip.

Programs parse this output, so it keeps the columns and keys that they look for in the real one's.
"""

import argparse
import dataclasses
import importlib.metadata
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from foothill._cli.command import Parser, execute
from foothill._hazards import journal
from foothill._hazards.report import spans
from foothill._support.machine import Machine, UsageError, describe_machine
from foothill._support.terminal import printable

_EMULATED = "Emulated by Foothill on the CPU"
_MEGABYTE = 2**20

Fields: TypeAlias = Iterable[tuple[str, object]]


@dataclasses.dataclass(frozen=True)
class _Process:
    id: int
    name: str
    megabytes: int


@dataclasses.dataclass(frozen=True)
class _Card:
    index: int
    machine: Machine
    processes: list[_Process]

    @property
    def name(self) -> str:
        """An A2 chip goes by "910B3", and an A3 chip by "Ascend910", without its board."""
        chip = self.machine.chip
        return chip.removeprefix("Ascend") if "910B" in chip else chip.partition("_")[0]

    @property
    def bus(self) -> str:
        return f"0000:{self.index + 1:02X}:00.0"

    @property
    def used(self) -> int:
        return sum(process.megabytes for process in self.processes)

    @property
    def capacity(self) -> int:
        return _megabytes(self.machine.capacity)


def _megabytes(count: int) -> int:
    return -(-count // _MEGABYTE)


def _cards() -> list[_Card]:
    machine = describe_machine()
    cards = [_Card(index, machine, []) for index in range(machine.devices)]
    usages = journal.read_usages(Path(journal.FOLDER)) if journal.FOLDER else ()
    for usage in sorted(usages, key=lambda usage: usage.process):
        if name := _name_if_running(usage.process):
            for card, current, peak in zip(cards, usage.current, usage.peak, strict=False):
                if peak:
                    card.processes.append(_Process(usage.process, name, _megabytes(current)))
    return cards


def _name_if_running(process: int) -> str | None:
    try:
        status = Path(f"/proc/{process}/stat").read_text(errors="replace")
    except OSError:
        return None
    name, _, rest = status.partition("(")[2].rpartition(") ")
    return None if rest.startswith("Z") else printable(name).replace("|", "_")


def _overview(cards: Sequence[_Card]) -> Iterator[str]:
    def rule(fill: str, *widths: int) -> str:
        return f"+{'+'.join(fill * width for width in widths)}+"

    def row(first: str, second: object, rest: str) -> str:
        return f"| {first:26}| {second!s:14}| {rest:51}|"

    thin, thick = rule("-", 27, 15, 52), rule("=", 27, 15, 52)
    version = importlib.metadata.version("foothill").partition("+")[0]  # The column is narrow.
    yield rule("-", 96)
    yield f"| {f'npu-smi {version:17}Version: {version:19}{_EMULATED}':95}|"
    yield thin
    yield row("NPU   Name", "Health", "Power(W)    Temp(C)           Hugepages-Usage(page)")
    yield row("Chip", "Bus-Id", "AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)")
    yield thick
    for card in cards:
        yield row(f"{card.index:<6}{card.name}", "OK", f"{'0.0':12}{'0':18}0    / 0")
        yield row("0", card.bus, f"{'0':12}{'0    / 0':18}{card.used:<5}/ {card.capacity}")
        yield thick
    yield thin
    yield row("NPU     Chip", "Process id", f"{'Process name':25}| Process memory(MB)")
    yield thick
    for card in cards:
        for process in card.processes:
            yield row(f"{card.index:<8}0", process.id, f"{process.name:25}| {process.megabytes}")
        if not card.processes:
            yield f"| {f'No running processes found in NPU {card.index}':95}|"
        yield thick


def _mapping(cards: Sequence[_Card]) -> Iterator[str]:
    rows = [
        (card.index, 0, card.index, f"Ascend {card.name.removeprefix('Ascend')}") for card in cards
    ]
    for cells in [("NPU ID", "Chip ID", "Chip Logic ID", "Chip Name"), *rows]:
        yield "\t" + "".join(f"{cell!s:31}" for cell in cells).rstrip()


def _topology(cards: Sequence[_Card]) -> Iterator[str]:
    names = [f"NPU{card.index}" for card in cards]
    yield "".join(f"{cell:11}" for cell in ["", *names]) + "CPU Affinity"
    for name in names:
        links = ["X" if other == name else "HCCS" for other in names]
        yield "".join(f"{cell:11}" for cell in [name, *links]) + spans(os.sched_getaffinity(0))


def _board(card: _Card) -> Fields:
    # Programs tell the generations apart by which of "Chip Type" and "NPU Name" is there.
    board = card.machine.chip.partition("_")[2] or "emulated"
    yield ("Chip Type", "Ascend") if "910B" in card.name else ("NPU Name", board)
    yield "Chip Name", card.name
    yield "Product Name", _EMULATED
    yield "PCIe Bus Info", card.bus


def _memory(card: _Card) -> Fields:
    yield "HBM Capacity(MB)", card.capacity


def _usages(card: _Card) -> Fields:
    yield from _memory(card)
    yield "HBM Usage Rate(%)", 100 * card.used // card.capacity
    yield "Aicore Usage Rate(%)", 0


def _common(card: _Card) -> Fields:
    yield from _usages(card)
    yield "Aicore Count", card.machine.cube_cores


_TYPES: dict[str, Callable[[_Card], Fields]] = {
    "board": _board,
    "common": _common,
    "health": lambda card: [("Health", "OK")],
    "memory": _memory,
    "usages": _usages,
}


def _field_lines(fields: Fields) -> Iterator[str]:
    return (f"\t{key:31}: {value}" for key, value in fields)


def _details(cards: Sequence[_Card], describe: Callable[[_Card], Fields]) -> Iterator[str]:
    for card in cards:
        yield from _field_lines([("NPU ID", card.index), ("Chip Count", 1), *describe(card)])
        yield ""


def _info(arguments: argparse.Namespace) -> None:
    cards = _cards()
    if arguments.card is not None:
        if not 0 <= arguments.card < len(cards):
            raise UsageError(f"-i must be from 0 to {len(cards) - 1}, but got {arguments.card}")
        cards = [cards[arguments.card]]
    if arguments.list:
        lines = [*_field_lines([("Total Count", len(cards))]), "", *_details(cards, lambda _: [])]
    elif arguments.mapping:
        lines = list(_mapping(cards))
    elif arguments.type == "topo":
        lines = list(_topology(cards))
    elif arguments.type:
        lines = list(_details(cards, _TYPES[arguments.type]))
    else:
        lines = list(_overview(cards))
    print("\n".join(lines))


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="npu-smi", description=f"Lists the npu devices. {_EMULATED}.")
    version = f"npu-smi version: {importlib.metadata.version('foothill')}"
    parser.add_argument("-v", "--version", action="version", version=version)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    info = commands.add_parser("info", help="show the devices, their memory and their processes")
    view = info.add_mutually_exclusive_group()
    view.add_argument("-l", dest="list", action="store_true", help="list the cards")
    view.add_argument("-m", dest="mapping", action="store_true", help="map cards to device numbers")
    view.add_argument("-t", dest="type", choices=[*_TYPES, "topo"], help="show one kind of detail")
    info.add_argument("-i", dest="card", type=int, help="only this card")
    info.add_argument("-c", type=int, choices=[0], help="only this chip; a card has one")
    info.set_defaults(run=_info)
    return execute(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
