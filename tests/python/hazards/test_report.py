"""The report's text and data, and the files that it is read from."""

import dataclasses
import os

from foothill._hazards import Finding, journal
from foothill._hazards.report import Report, Usage, spans

FINDING = Finding("dtype", "op", "Why.", "How.", "/elsewhere/a.py", 3, 1)


def report_of(*changes):
    report = Report()
    for change in changes:
        report.add_finding(vars(FINDING) | change)
    return report


def test_hazards_come_in_order_of_line(tmp_path):
    (tmp_path / "b.py").write_text("first()\n    second()\n")
    own = {"filename": str(tmp_path / "b.py"), "line": 2}
    report = report_of(
        {"kind": "stream"},
        own | {"rank": 0, "count": 999, "test": "t1"},
        *(own | {"rank": r, "reason": "Other sizes.", "test": f"t{r}"} for r in (1, 2, 5, 6)),
    )
    report.set_usage(1, Usage("Ascend910B3", "warn", 1, 4096, [], [0, 512]))
    report.set_usage(2, Usage("Ascend910B3", "warn", 2, 4096, [], [0, 1024]))
    assert list(report.as_lines(tmp_path)) == [
        "Foothill on Ascend910B3: 2 hazards",
        "",
        "/elsewhere/a.py:3: hazard [stream] op, 1 time",
        "  Reason: Why.",
        "  Remedy: How.",
        "",
        "b.py:2: hazard [dtype] op, 1,003 times, on ranks 0-2,5-6",
        "  | second()",
        "  Reason: Why.",
        "  Remedy: How.",
        "  Tests:  t1, t2, t5 and 1 more",
        "",
        "Peak memory",
        "  npu:1  1.0 KiB of 4.0 KiB (25%), the most in any one of 2 processes",
    ]
    data = report.as_data()
    assert (len(data["hazards"]), data["notes"]) == (2, [])


def test_a_run_without_checks_does_not_pass_for_a_clean_one(tmp_path):
    report = Report()
    report.set_usage(1, Usage("Ascend910B3", "off", 1, 4096, [], [512]))
    assert next(report.as_lines(tmp_path)).endswith("no hazards, but checks were off")


def test_users_text_stays_text(tmp_path):
    text = "é\033[2J\x9b\r\nx\u202e\udcff"
    (tmp_path / text).write_text("print('\033]0;title\a')")
    fields = dict.fromkeys(("operator", "reason", "remedy", "test"), text)
    report = report_of(fields | {"filename": str(tmp_path / text), "line": 1})
    lines = list(report.as_lines(tmp_path))
    assert all(line.isprintable() for line in lines)
    assert lines[2].startswith(r"é\x1b[2J\x9b\r\nx\u202e\udcff:1: hazard")
    assert lines[3] == r"  | print('\x1b]0;title\x07')"
    assert report.as_data()["hazards"][0]["reason"] == text


def test_a_script_that_was_a_pipe_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    lines = report_of({"filename": str(tmp_path / "pipe")}).as_lines(tmp_path)
    assert not any("|" in line for line in lines)


def test_spans():
    assert [spans(numbers) for numbers in ([], [4], [3, 0, 1, 7, 8, 9])] == ["", "4", "0-1,3,7-9"]


def test_files_that_were_cut_short_lose_only_their_last_line(tmp_path):
    writer = journal._Writer(str(tmp_path))
    odd = dataclasses.replace(FINDING, filename="\n\udcff")
    for finding, times in [(odd, 5), (FINDING, 1), (odd, 5)]:
        writer.add(finding, times)
    (path,) = tmp_path.iterdir()
    assert [finding["count"] for finding in journal.read_findings(tmp_path)] == [10, 1]
    os.truncate(path, path.stat().st_size - 5)
    (kept,) = journal.read_findings(tmp_path)
    assert kept["filename"] == odd.filename
    (tmp_path / "empty.memory").touch()
    assert not list(journal.read_usages(tmp_path))


def test_a_process_that_outlives_the_run_goes_on_quietly(tmp_path, capsys):
    journal._Writer(str(tmp_path / "gone")).add(FINDING, 1)
    assert capsys.readouterr().err == ""
    (tmp_path / "file").touch()
    writer = journal._Writer(str(tmp_path / "file"))
    writer.add(FINDING, 1)
    writer.add(FINDING, 1)
    assert capsys.readouterr().err.count("the report will lack some hazards") == 1


def test_a_journal_with_a_torn_line_is_not_whole(tmp_path):
    folder = journal.create(tmp_path)
    journal._Writer(str(folder)).add(FINDING, 1)
    assert journal.is_whole(folder)
    os.truncate(next(folder.iterdir()), 30)
    assert not journal.is_whole(folder)
