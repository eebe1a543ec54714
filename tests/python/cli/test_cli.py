import importlib.metadata

import pytest

from foothill._cli.main import main


def test_version_and_help_need_no_device(foothill_command):
    version = foothill_command("--version", variables={"FOOTHILL": "nonsense"})
    assert version.stdout == f"foothill {importlib.metadata.version('foothill')}\n"
    assert "demo" in foothill_command("--help", variables={"FOOTHILL": "nonsense"}).stdout


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [([], "required: COMMAND"), (["dmeo"], "'dmeo'"), (["demo", "--fast\ner"], "--fast er")],
)
def test_bad_arguments_get_one_line(capsys, arguments, phrase):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2
    assert line.startswith("foothill: error: ") and phrase in line


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [({"FOOTHILL": "off"}, "FOOTHILL=off"), ({"FOOTHILL_CHIP": "Z80"}, "Ascend910B3")],
)
def test_bad_settings_get_one_line(foothill_command, variables, phrase):
    result = foothill_command("demo", variables=variables, status=2)
    (line,) = result.stderr.splitlines()
    assert result.stdout == ""
    assert phrase in line


def test_demo_passes_on_its_status_and_an_interrupt_is_quiet(monkeypatch):
    def interrupted():
        raise KeyboardInterrupt

    for demo, status in [(lambda: None, 0), (lambda: 1, 1), (interrupted, 130)]:
        monkeypatch.setattr("foothill._cli.demo.main", demo)
        assert main(["demo"]) == status
