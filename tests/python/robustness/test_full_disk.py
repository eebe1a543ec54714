"""A file is whole or absent, and a failure is told. A limit on file size stands for a full disk."""

import contextlib
import gzip
import json
import os
import resource

import pytest
import torch
import torchair
from torch_npu import profiler
from torch_npu.profiler import dynamic_profile

from foothill._support import files
from foothill._torch_npu.profiler import dynamic_profile as dynamic

pytestmark = pytest.mark.filterwarnings("ignore:.*(using warmup|clears events|deprecated)")


@contextlib.contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def recorded():
    with profiler.profile(with_stack=True, record_shapes=True, profile_memory=True) as profile:
        for _ in range(10):
            torch.ones(2, device="npu")
    return profile


def captured():
    graph, x = torch.npu.NPUGraph(), torch.ones(2, device="npu")
    with torch.npu.graph(graph):
        x.add_(1)
    return graph


WRITERS = {
    "trace.json": lambda: recorded().export_chrome_trace,
    "trace.json.gz": lambda: recorded().export_chrome_trace,
    "stacks.txt": lambda: recorded().export_stacks,
    "memory.json": lambda: recorded().export_memory_timeline,
    "snapshot.pickle": lambda: torch.npu.memory._dump_snapshot,
    "graph.txt": lambda: captured().debug_dump,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_does_not_fit_is_an_error_and_leaves_the_old_one(name, tmp_path):
    path, write = tmp_path / name, WRITERS[name]()
    path.write_text("old")
    with pytest.raises(OSError, match=name), room_for(4):
        write(str(path))
    assert os.listdir(tmp_path) == [name] and path.read_text() == "old"
    WRITERS[name]()(str(path))
    assert os.listdir(tmp_path) == [name] and path.stat().st_size > 4


def test_a_compressed_trace_is_whole(tmp_path):
    recorded().export_chrome_trace(path := tmp_path / "trace.json.gz")
    trace = json.loads(gzip.decompress(path.read_bytes()))
    assert trace["traceName"] == str(path) and trace["traceEvents"]


def test_training_goes_on_after_a_profile_is_lost(tmp_path, capsys):
    with profiler.profile(
        schedule=profiler.schedule(wait=0, active=1),
        on_trace_ready=profiler.tensorboard_trace_handler(tmp_path),
    ) as profile:
        with room_for(600):
            profile.step()
        assert "the profile that ended at step 1 is lost" in capsys.readouterr().err
        assert not os.listdir(tmp_path)
        torch.ones(2, device="npu")
    (trace,) = tmp_path.rglob("trace_view.json")
    assert "aten::ones" in {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}


def test_a_dynamic_profile_leaves_no_torn_configuration(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(dynamic, "_watcher", dynamic._Watcher())
    with room_for(4):
        dynamic_profile.init(str(tmp_path))
    dynamic_profile.step()
    assert "cannot create" in capsys.readouterr().err and not os.listdir(tmp_path)


def test_a_compiled_function_goes_on_without_its_dump(tmp_path, capsys):
    config = torchair.CompilerConfig()
    config.debug.data_dump.type, config.debug.data_dump.path = "npy", tmp_path
    backend = torchair.get_npu_backend(compiler_config=config)
    double, x = torch.compile(lambda x: x + x, backend=backend), torch.ones(99, device="npu")
    double(x)
    with room_for(200):
        assert double(x).tolist() == double(x).tolist() == [2] * 99
    assert capsys.readouterr().err.count("the dump lacks") == 1
    assert {path.parent.name for path in tmp_path.rglob("*") if path.is_file()} == {"0"}


def test_links_modes_and_pipes_stay_what_they_are(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.touch(0o600)
    link.symlink_to(file)
    files.write_whole(link, "new")
    assert link.is_symlink() and file.read_text() == "new" and file.stat().st_mode & 0o777 == 0o600
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as source, open(writer, "wb"):
        files.write_whole(f"/dev/fd/{writer}", "piped")
        assert source.read(9) == b"piped"
