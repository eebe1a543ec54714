"""The report as GitHub's workflow commands and as SARIF."""

import json
import os
import re
import warnings
from urllib.parse import unquote, unquote_to_bytes

import pytest

from foothill._hazards import Finding, HazardError, sarif, workflow_commands
from foothill._hazards.checks import report as meet
from foothill._hazards.finding import KINDS
from foothill._hazards.report import Report, Usage

FINDING = Finding("dtype", "aten::mm", "Why.", "How.", "a.py", 2, 1)
TEXTS = [
    "\n::error::x",
    "\r::stop-commands::x",
    "::add-mask::x",
    "x" * 90 + " ::error::wrapped",
    "a ##[error]b ###[group]",
    "100%0A, line=9::: %25",
    "{0} {{1}} [link](1) [a][b](https://example.com)",
    "`` <img src=x> ` **bold** @name \\",
    "é\033[2J\x85\u2028\u202e\udcff",
]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    folder = tmp_path / "checkout"
    (folder / "src").mkdir(parents=True)
    (folder / "src/a.py").write_text("if x:\n    y = x @ x\n")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(folder))
    return folder


def report_of(*changes):
    report = Report()
    for change in changes:
        report.add_finding(vars(FINDING) | change)
    return report


def commands_in(log):
    """The lines that GitHub's runner would try to obey."""
    lines = re.split("[\r\n]", log)
    return [line for line in lines if line.lstrip().startswith("::") or "##[" in line]


def parsed(command):
    head, message = command.removeprefix("::").split("::", 1)
    name, listed = head.split(" ", 1)
    properties = dict(each.split("=", 1) for each in listed.split(","))
    return name, {key: unquote(value) for key, value in properties.items()}, unquote(message)


def run_of(report, here, status=0, caveats=()):
    log = json.loads(sarif.render(report, here, status, caveats))
    assert log["version"] == "2.1.0"
    (run,) = log["runs"]
    return run


def location_of(result):
    return result["locations"][0]["physicalLocation"]


def test_an_annotation_is_on_its_line_of_the_workspace(workspace, monkeypatch):
    report = report_of({"rank": 0}, {"rank": 1, "count": 2})
    assert list(workflow_commands.annotations(report, workspace / "src")) == [
        "::warning file=src/a.py,line=2,title=Foothill%3A dtype hazard in aten%3A%3Amm::"
        "src/a.py:2: [dtype] aten::mm, 3 times, on ranks 0-1%0AReason: Why.%0ARemedy: How."
    ]
    monkeypatch.setenv("GITHUB_ACTIONS", "false")
    assert not list(workflow_commands.annotations(report, workspace))


def test_a_result_has_its_rule_place_and_count(workspace):
    report = report_of({"rank": 0, "checks": "strict"}, {"rank": 1, "count": 2})
    run = run_of(report, workspace / "src")
    (result,), rules = run["results"], run["tool"]["driver"]["rules"]
    assert [rule["id"] for rule in rules] == [*KINDS, "incomplete"]
    assert rules[result["ruleIndex"]]["id"] == result["ruleId"] == "dtype"
    assert (result["level"], result["occurrenceCount"]) == ("error", 3)
    assert result["message"]["text"] == (
        "Hazard: [dtype] aten::mm, 3 times, on ranks 0-1\nReason: Why.\nRemedy: How."
    )
    assert location_of(result) == {
        "artifactLocation": {"uri": "src/a.py", "uriBaseId": "%SRCROOT%"},
        "region": {"startLine": 2, "endLine": 2, "startColumn": 5, "endColumn": 14},
    }
    assert run["originalUriBaseIds"]["%SRCROOT%"]["uri"] == workspace.as_uri() + "/"


def test_a_workspace_behind_a_link_and_none_at_all(workspace, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(workspace)
    for variable, uri in [(tmp_path / "link", "src/a.py"), ("", "a.py")]:
        monkeypatch.setenv("GITHUB_WORKSPACE", str(variable))
        (result,) = run_of(report_of({}), workspace / "src")["results"]
        assert location_of(result)["artifactLocation"]["uri"] == uri


def test_places_outside_the_workspace_or_without_a_file(workspace, tmp_path):
    outside = tmp_path / "checkout-library.py"
    outside.touch()
    report = report_of({"filename": str(outside)}, {"filename": "<string>"})
    report.add_gap("foothill run", "the disk is full", "Make room.")
    commands = list(map(parsed, workflow_commands.annotations(report, workspace)))
    assert [(name, list(properties), text.split()[0]) for name, properties, text in commands] == [
        ("warning", ["title"], f"{outside}:2:"),
        ("warning", ["title"], "<string>:2:"),
        ("error", ["title"], "<unknown>:0:"),
    ]
    locations = map(location_of, run_of(report, workspace)["results"])
    assert [(each["artifactLocation"], each["region"]["startLine"]) for each in locations] == [
        ({"uri": outside.as_uri()}, 2),
        ({"uri": "%3Cstring%3E"}, 2),
        ({"uri": "%3Cunknown%3E"}, 1),
    ]


def test_fingerprints_survive_a_move_and_tell_equal_lines_apart(tmp_path):
    def fingerprints(name, code, lines, **changes):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.py").write_text(code)
        report = report_of(*({"line": line} | changes for line in lines))
        results = run_of(report, tmp_path / name)["results"]
        return [result["partialFingerprints"]["foothillHazard/v1"] for result in results]

    first = fingerprints("first", "x @ x\nx @ x\ny @ y\n", [1, 2, 3])
    assert len(set(first)) == 3
    moved = "if x:\r\n  y@y\r\n  x @ x\r\n  x @ x\r\n"
    assert fingerprints("moved", moved, [2, 3, 4], reason="Sizes.") == [first[2], *first[:2]]
    assert fingerprints("other", "x @ x\n", [1], operator="aten::bmm")[0] not in first


def test_only_a_whole_run_passes_as_clean(tmp_path):
    def is_successful(report, *ending):
        return run_of(report, tmp_path, *ending)["invocations"][0]["executionSuccessful"]

    unchecked, incomplete = Report(), report_of({})
    unchecked.set_usage(1, Usage("Ascend910B3", "off", 1, 4096, [], [512]))
    incomplete.add_gap("foothill run", "the disk is full", "Make room.")
    assert is_successful(Report()) and is_successful(report_of({}), 1, ["It failed."])
    assert not is_successful(Report(), -9, ["It died."])
    assert not is_successful(unchecked) and not is_successful(incomplete)


@pytest.fixture(params=TEXTS, ids=range(len(TEXTS)))
def hostile(request, workspace):
    """The fields of a finding, each of which has the text. So has its source line."""
    text = request.param
    name = text.replace("/", "")
    (workspace / name).write_text(f"\n{' '.join(text.split())}\n", errors="backslashreplace")
    fields = dict.fromkeys(("operator", "reason", "remedy"), text)
    return fields | {"filename": str(workspace / name)}


def test_users_text_makes_no_command(hostile, workspace):
    report = report_of(hostile | {"test": hostile["reason"]})
    assert commands_in("\n".join(report.as_lines(workspace))) == []
    (command,) = workflow_commands.annotations(report, workspace)
    assert command.isprintable() and "##[" not in command
    name, properties, message = parsed(command)
    assert (name, len(message.splitlines())) == ("warning", 4)
    assert properties.pop("title").startswith("Foothill: dtype hazard in ")
    assert properties in ({}, {"file": os.path.basename(hostile["filename"]), "line": "2"})


def test_a_name_with_separators_is_annotated_as_it_is(workspace):
    name = "a,line=9::b%0A.py"
    (workspace / name).touch()
    report = report_of({"filename": name, "reason": "100%0A"})
    ((_, properties, message),) = map(parsed, workflow_commands.annotations(report, workspace))
    assert (properties["file"], properties["line"]) == (name, "2")
    assert "\nReason: 100%0A\n" in message


def test_users_text_makes_no_command_in_a_warning_or_an_error(hostile, checks):
    finding = Finding(**vars(FINDING) | hostile)
    with pytest.raises(HazardError) as caught:
        meet(finding, f"op: {finding.reason}")
    checks("warn")
    with pytest.warns(RuntimeWarning) as warned:
        meet(finding, f"op: {finding.reason}")
    (each,) = warned
    shown = warnings.formatwarning(each.message, each.category, each.filename, each.lineno)
    assert commands_in(f"{caught.value}\n{shown}") == []


def test_users_text_makes_no_link_or_placeholder(hostile, workspace):
    run = run_of(report_of(hostile), workspace, 1, [hostile["reason"]])
    json.dumps(run, ensure_ascii=False).encode()  # A lone surrogate would raise.
    (result,) = run["results"]
    (notification,) = run["invocations"][0]["toolExecutionNotifications"]
    for text in (*result["message"].values(), notification["message"]["text"]):
        assert "](" not in text and not re.search("[{}]", re.sub("{{|}}", "", text))
    for paragraph in result["message"]["markdown"].split("\n\n"):
        fence, inside = re.fullmatch(r"\w+: (`+) (.*) \1", paragraph).groups()
        assert fence not in inside
    uri = location_of(result)["artifactLocation"]["uri"]
    assert re.fullmatch(r"[\w.~%-]+", uri, re.ASCII)
    assert unquote_to_bytes(uri) == os.fsencode(os.path.basename(hostile["filename"]))
