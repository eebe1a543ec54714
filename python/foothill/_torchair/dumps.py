"""The files that the debugging options ask for."""

import collections
import csv
import io
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Interpreter, Node

from foothill._support import files, terminal
from foothill._torch.dispatcher import OpOverload
from foothill._torch.pytree import tree_leaves
from foothill._torchair.configs.compiler_config import CompilerConfig
from foothill._torchair.passes import nodes

_numbers = itertools.count(1)


def next_graph_name() -> str:
    """No other graph has it, in this process or in another of the same job."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if distributed else 0
    return f"graph_{next(_numbers)}_rank_{rank}_pid_{os.getpid()}"


def _write(path: Path, data: str | bytes) -> bool:
    """Returns whether it could. A dump that fails does not end the program."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_whole(path, data)
    except OSError as error:
        terminal.print_loss(f"the dump lacks '{path}': {error}")
        return False
    return True


def dump_graph(module: GraphModule, config: CompilerConfig, name: str) -> None:
    options = config.debug.graph_dump
    if options.type:
        as_code = options.type.raw == "py"
        text = module.print_readable(print_output=False) if as_code else f"{module.graph}\n"
        _write(Path(options.path.raw or ".", f"{name}.{'py' if as_code else 'txt'}"), text)


def dump_summary(module: GraphModule, config: CompilerConfig, name: str) -> None:
    if config.debug.fx_summary.type:
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        counts = collections.Counter(str(n.target) for n in calls if not nodes.is_getitem(n))
        table = io.StringIO()
        csv.writer(table).writerows([("operator", "calls"), *counts.most_common()])
        _write(Path(f"summary_{name}.csv"), table.getvalue())


def data_dumper(
    module: GraphModule, config: CompilerConfig, name: str
) -> Callable[..., Any] | None:
    """A runner that saves the operators' tensors, if the options ask for one."""
    if config.debug.data_dump.type:
        options = config.debug.data_dump
        keep = options.filter.raw or (lambda node: node)
        folder = Path(options.path.raw or ".", name)
        return _Dumper(module, folder, lambda n: keep(n) is not None).run
    options = config.dump_config
    if not options.enable_dump:
        return None
    chosen = {
        n for n in module.graph.nodes if "torchair_enable_data_dump" in n.meta.get("scope", ())
    }
    chosen |= {n for n in module.graph.nodes if n.name in options.dump_layer.raw.split()}
    everything = not chosen and not options.dump_layer
    dumper = _Dumper(module, Path(options.dump_path.raw, name), lambda n: everything or n in chosen)
    if options.dump_mode.raw != "all":
        dumper.sides = (options.dump_mode.raw,)
    spans = [span.split("-") for span in options.dump_step.raw.split("|") if span]
    dumper.steps = [range(int(span[0]), int(span[-1]) + 1) for span in spans]
    return dumper.run


class _Dumper(Interpreter):
    def __init__(self, module: GraphModule, folder: Path, wanted: Callable[[Node], bool]) -> None:
        super().__init__(module)
        self.sides: tuple[str, ...] = ("input", "output")
        self.steps: list[range] = []
        self._folder = folder
        self._wanted = wanted
        self._step = -1

    def run(self, *args: Any, **kwargs: Any) -> Any:
        self._step += 1
        return super().run(*args, **kwargs)

    def run_node(self, n: Node) -> Any:
        due = not self.steps or any(self._step in span for span in self.steps)
        if not (due and isinstance(n.target, OpOverload) and self._wanted(n)):
            return super().run_node(n)
        self._save(n, "input", self.fetch_args_kwargs_from_env(n))
        result = super().run_node(n)
        self._save(n, "output", result)
        return result

    def _save(self, node: Node, side: str, values: Any) -> None:
        if side not in self.sides:
            return
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
        for index, tensor in enumerate(tensors):
            tensor = tensor.detach().cpu()
            if tensor.is_floating_point() and tensor.dtype not in (torch.half, torch.double):
                tensor = tensor.float()  # NumPy has no bfloat16 or float8.
            name = f"{node.name}-{node.target}.{side.upper()}.{index}.npy"
            data = io.BytesIO()
            np.save(data, tensor.numpy(force=True))
            if not _write(self._folder / str(self._step) / name, data.getvalue()):
                terminal.print_loss(f"the dump in '{self._folder}' ends here")
                self.sides = ()
                return
