import csv
import json
import os

import pytest
import torch
import torch_npu
from torch_npu import profiler
from torch_npu.profiler import dynamic_profile

from foothill._torch_npu.profiler import dynamic_profile as dynamic

pytestmark = pytest.mark.filterwarnings("ignore:.*(using warmup|clears events)")


def work():
    x = torch.ones(8, 4, device="npu")
    return torch_npu.npu_format_cast(x @ x.t(), 29)


def slices(path):
    events = json.loads(path.read_text())["traceEvents"]
    return [event for event in events if event.get("ph") == "X"]


def traces(folder):
    return sorted(folder.glob("*_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json"))


def steps_in(trace):
    return sorted(event["name"] for event in slices(trace) if "ProfilerStep" in event["name"])


def test_a_schedule_writes_upstreams_folders(tmp_path):
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=1, warmup=1, active=2, repeat=2),
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path), worker_name="w"),
        record_shapes=True,
    ) as profile:
        profile.add_metadata('say "hi"', "back\\slash")
        profile.add_metadata_json("sizes", "[8, 4]")
        for _ in range(9):
            work()
            profile.step()
    first, second = traces(tmp_path)
    assert first.parts[-3].startswith(f"w_{os.getpid()}_")
    assert steps_in(first) == ["ProfilerStep#2", "ProfilerStep#3"]
    assert steps_in(second) == ["ProfilerStep#6", "ProfilerStep#7"]
    assert json.loads(second.read_text())["sizes"] == [8, 4]
    metadata = json.loads((second.parents[1] / "profiler_metadata.json").read_text())
    assert metadata.items() >= {'say "hi"': "back\\slash", "sizes": [8, 4]}.items()
    with first.with_name("operator_details.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["Name"] == "aten::mm"]
    assert [row["Input Shapes"] for row in rows] == ["8,4;4,8"] * 2
    profiler.profiler.analyse(str(tmp_path))
    with pytest.raises(FileNotFoundError):
        profiler.profiler.analyse(str(tmp_path / "elsewhere"))


def test_the_npu_activity_alone_gives_a_trace_and_stacks(tmp_path):
    profile = profiler.profile(activities=[profiler.ProfilerActivity.NPU], with_stack=True)
    profile.start()
    work()
    profile.stop()
    profile.stop()
    profile.export_chrome_trace(tmp_path / "new" / "trace.json")
    (cast, *_) = [
        e for e in slices(tmp_path / "new/trace.json") if e["name"] == "npu::npu_format_cast"
    ]
    assert cast["dur"] > 0 and {"ts", "pid", "tid"} <= set(cast)
    profile.export_stacks(str(tmp_path / "stacks"), "self_npu_time_total")
    assert "work" in (tmp_path / "stacks").read_text()


def test_counters_that_do_not_exist_are_named():
    config = profiler._ExperimentalConfig(
        profiler_level=profiler.ProfilerLevel.Level1,
        aic_metrics=profiler.AiCMetrics.PipeUtilization,
        export_type=[profiler.ExportType.Text, profiler.ExportType.Db],
        l2_cache=True,
    )
    with pytest.warns(UserWarning, match="nothing for: aic_metrics, export_type=Db, l2_cache$"):
        profiler.profile(experimental_config=config)
    assert profiler._ExperimentalConfig()._not_collected() == []


def test_bad_arguments():
    with pytest.warns(UserWarning, match="active=0, reset it to 1"):
        assert profiler.schedule(0, 0)(0) == profiler.ProfilerAction.RECORD_AND_SAVE
    with pytest.raises(TypeError, match="'npu'"):
        profiler.profile(activities=["npu"])


def test_editing_the_dynamic_configuration_starts_a_profile(tmp_path, monkeypatch):
    def edit(text, time):
        (tmp_path / "profiler_config.json").write_text(text)
        os.utime(tmp_path / "profiler_config.json", (time, time))

    def run(*steps):
        for step in steps:
            with torch.profiler.record_function(f"mine {step}"):
                work()
            dynamic_profile.step()

    monkeypatch.setattr(dynamic, "_watcher", dynamic._Watcher())
    dynamic_profile.init(str(tmp_path))
    run(0)
    edit("{half written", 1)
    with pytest.warns(UserWarning, match="cannot use"):
        run(1)
    edit(json.dumps({"prof_dir": str(tmp_path), "start_step": 4, "active": 2}), 2)
    run(2, 3, 4, 5, 6)
    (trace,) = traces(tmp_path)
    assert sorted(e["name"] for e in slices(trace) if "mine" in e["name"]) == ["mine 4", "mine 5"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_configuration_saved_on_windows_is_read(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic, "_watcher", dynamic._Watcher())
    folder = tmp_path / "性能"
    text = json.dumps({"prof_dir": str(folder), "start_step": -1}, indent=2, ensure_ascii=False)
    (tmp_path / "profiler_config.json").write_text(f"\ufeff{text}\n", encoding, newline="\r\n")
    dynamic_profile.init(str(tmp_path))
    for _ in range(2):
        dynamic_profile.step()
        work()
    assert len(traces(folder)) == 1


@pytest.mark.parametrize(
    "fault",
    [
        {"experimental_config": {"aic_metrics": ["Memory"]}},
        {"experimental_config": {"export_type": 1}},
        {"experimental_config": {"no_such_setting": True}},
        {"prof_dir": "a\0b"},
    ],
    ids=str,
)
def test_a_faulty_dynamic_configuration_only_warns(fault, tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic, "_watcher", dynamic._Watcher())
    settings = {"prof_dir": str(tmp_path), "start_step": -1} | fault
    (tmp_path / "profiler_config.json").write_text(json.dumps(settings))
    dynamic_profile.init(str(tmp_path))
    with pytest.warns(UserWarning, match="cannot use the settings"):
        dynamic_profile.step()
    dynamic_profile.step()
    assert traces(tmp_path) == []


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_flops_are_counted_on_the_npu_only(mode):
    counter = torch_npu.utils.FlopsCounter()
    x, weight, heads = torch.ones(3, 5), torch.ones(7, 5), torch.ones(1, 2, 4, 8, device="npu")
    counter.start()
    try:
        with mode():
            torch.nn.functional.linear(x, weight)
            torch.nn.functional.linear(x.npu(), weight.npu())
            counter.pause()
            torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
            counter.resume()
        linear, attention = 2 * 3 * 5 * 7, 2 * (2 * 2 * 4 * 4 * 8)
        assert counter.get_flops() == [linear, linear + attention]
    finally:
        counter.stop()
    assert counter.get_flops() == [0, 0]
