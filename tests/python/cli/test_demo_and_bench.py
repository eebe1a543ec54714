import json
import re
from xml.etree import ElementTree

import pytest
import torch

from foothill import _C
from foothill._cli.bench import cases, models
from foothill._cli.main import main


def test_the_demo_prints_its_errors_and_its_tier(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    kernel, layer = map(float, re.findall(r"\d\.\de-\d\d", output))
    assert kernel < 5e-4 < layer < 5e-2
    assert f"ISA tier: {_C.current_tier()}" in output


def test_bench_writes_a_table_json_and_a_chart(tmp_path, capsys):
    data, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    arguments = ["bench", "gelu", "128x256x512", "--rounds=1", f"--json={data}", f"--chart={chart}"]
    assert main(arguments) == 0
    (result,) = json.loads(data.read_text())["results"]
    assert result["is_right"]
    assert result["name"] in capsys.readouterr().out
    assert result["name"] in ElementTree.parse(chart).getroot().itertext()


@pytest.mark.parametrize("arguments", [["nothing"], ["--rounds=0"], ["--json=/no/such/folder"]])
def test_bench_refuses_bad_arguments_at_once(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    printed = capsys.readouterr()
    assert not printed.out and printed.err.count("\n") == 1


def test_bench_says_that_models_need_transformers(monkeypatch, capsys):
    monkeypatch.setattr(models, "are_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "model"])
    assert "pip install transformers" in capsys.readouterr().err


# Inductor would take a minute to build its peer.
@pytest.mark.parametrize("name", [name for name in cases.CASES if "compiled" not in name])
def test_each_case_computes_what_it_expects_at_a_small_size(name):
    kind, sizes = name.rsplit(maxsplit=1)
    first, *others = map(int, sizes.split("x"))
    most_first, most = (1, 64) if name in cases.MODELS else (8, 256)
    small = [min(first, most_first), *(min(size, most) for size in others)]
    case = cases.build(f"{kind} {'x'.join(map(str, small))}")
    assert case.is_right(case.ours)
    assert not case.is_right(lambda: torch.ones_like(case.expected))
