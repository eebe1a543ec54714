"""The debugging files and the logger."""

import csv
import logging

import numpy as np
import torch
import torchair
from blocks import randn
from torch.testing import assert_close

aten = torch.ops.aten


def test_debugging_files(compiler, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    debug = compiler.config.debug
    debug.graph_dump.type, debug.graph_dump.path = "py", "graphs"
    debug.fx_summary.type = "csv"
    debug.data_dump.type = "npy"
    debug.data_dump.filter = lambda node: node if node.name == "cos" else None
    x = randn(3)
    compiler(lambda x: x.sin().cos().sin())(x)
    assert ["aten.cos" in path.read_text() for path in tmp_path.glob("graphs/*.py")] == [True] * 2
    (summary,) = tmp_path.glob("summary_*.csv")
    assert ["aten.sin.default", "2"] in csv.reader(summary.read_text().splitlines())
    (output,) = tmp_path.glob("graph_*/0/*OUTPUT*")
    assert_close(torch.from_numpy(np.load(output)), x.sin().cos().cpu())


def test_dump_config_chooses_steps_sides_and_operators(compiler, tmp_path):
    def function(x):
        with torchair.scope.data_dump():
            x = x.sin()
        return x.cos()

    dump = compiler.config.dump_config
    dump.enable_dump, dump.dump_path, dump.dump_step, dump.dump_mode = (
        True,
        tmp_path,
        "1-2",
        "input",
    )
    compiled = compiler(function)
    for _ in range(4):
        compiled(randn(2).bfloat16())
    assert sorted(f"{path.parent.name}/{path.name}" for path in tmp_path.rglob("*.npy")) == [
        "1/sin-aten.sin.default.INPUT.0.npy",
        "2/sin-aten.sin.default.INPUT.0.npy",
    ]


def test_logger(caplog):
    assert torchair.logger is logging.getLogger("torchair")
    with caplog.at_level(logging.WARNING, "torchair"):
        for _ in range(2):
            torchair.logger.warning_once("once")
        torchair.logger.event("step %d", 3)
    assert [(r.levelname, r.message) for r in caplog.records] == [
        ("WARNING", "once"),
        ("EVENT", "step 3"),
    ]
