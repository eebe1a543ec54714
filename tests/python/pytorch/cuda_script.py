"""A script for CUDA, with the one import added. It changes torch, so it has a process to itself."""

import io

import torch
import torch.distributed as dist
from signatures import misfit
from torch import nn
from torch_npu.contrib import transfer_to_npu  # noqa: F401

from foothill._torch.patching import PATCHES

NPU0, NPU1 = torch.device("npu:0"), torch.device("npu:1")


def devices():
    assert torch.cuda.is_available() and torch.cuda.device_count() == torch.npu.device_count()
    assert torch.cuda.get_device_name("cuda:1") == torch.npu.get_device_name(1)
    with torch.cuda.device(torch.device("cuda:1")):
        assert torch.ones(1).cuda().device == NPU1
    with torch.cuda.stream(torch.cuda.Stream("cuda:0")):
        torch.cuda.current_stream().synchronize()
    kept = torch.empty(1000, device="cuda")
    assert torch.cuda.memory.memory_allocated("cuda") >= kept.nbytes


def tensors():
    host = torch.ones(2)
    for made in (
        torch.tensor([1], device="cuda:1"),
        torch.as_tensor([1], dtype=torch.int8, device="cuda:1"),
        torch.randn_like(host, device=torch.device("cuda", 1)),
        torch.arange(3, device=1),
        torch.fft.fftfreq(4, device="cuda:1"),
        host.new_zeros(1, device="cuda:1"),
        host.to("cuda:1", torch.half),
        host.cuda(1, non_blocking=True),
        host.cuda(device="cuda:1"),
    ):
        assert made.device == NPU1 and made.is_cuda
    assert not host.is_cuda and torch.cuda.FloatTensor([1]).device == NPU0
    with torch.device("cuda:1"):
        assert nn.Linear(1, 1).weight.device == NPU1
    lazy = nn.LazyLinear(2).to("cuda").cuda()
    assert lazy(host.cuda()).device == NPU0


def randomness():
    generator = torch.Generator(device="cuda").manual_seed(1)
    assert isinstance(generator, torch.Generator) and isinstance(
        torch.default_generator, torch.Generator
    )
    torch.cuda.manual_seed_all(1)
    assert torch.equal(
        torch.rand(3, device="cuda"), torch.rand(3, device="cuda", generator=generator)
    )


def training():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Flatten(), nn.Dropout(0.1), nn.Linear(8, 1)).cuda()
    optimizer, scaler = (
        torch.optim.AdamW(model.parameters(), 0.05),
        torch.amp.GradScaler(init_scale=8.0),
    )
    loader = torch.utils.data.DataLoader(torch.ones(80, 2, 4), 4, shuffle=True, pin_memory=True)
    losses = []
    for step, batch in enumerate(loader):
        with torch.cuda.amp.autocast() if step % 2 else torch.autocast(device_type="cuda"):
            output = model(batch.to("cuda"))
        assert output.dtype == torch.half
        losses.append((output.float() - 3).square().mean())
        optimizer.zero_grad()
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.is_enabled() and losses[-1] < losses[0] / 4


def checkpoints():
    torch.save(torch.ones(2), "cuda")
    assert torch.load("cuda", map_location="cuda:1").device == NPU1
    assert torch.load("cuda").device.type == "cpu"
    buffer = io.BytesIO()
    torch.save(torch.ones(2).cuda(), buffer)
    buffer.seek(0)
    assert torch.load(buffer, map_location={"npu:0": "cuda:1"}).device == NPU1
    buffer.seek(0)
    assert torch.load(buffer, map_location={"cuda:0": "cuda:1"}).device == NPU1


def compilers():
    def function(x):
        return torch.zeros_like(x) + x

    x = torch.ones(2).cuda()
    assert torch.equal(torch.jit.script(function)(x), x)
    moved = torch.compile(lambda x: function(x.to("cuda")), backend="aot_eager", fullgraph=True)
    assert torch.equal(moved(torch.ones(2)), x)


def profiling():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.ones(2).cuda().sin()
    assert "aten::sin" in profile.key_averages().table(sort_by="cuda_time_total")


def nccl():
    assert dist.is_nccl_available()
    dist.init_process_group(backend="nccl", store=dist.HashStore(), world_size=1, rank=0)
    assert dist.get_backend() == dist.get_backend(dist.new_group([0], backend="nccl")) == "hccl"
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).cuda(), device_ids=["cuda:0"])
    model(torch.ones(2)).sum().backward()
    assert dist.init_device_mesh("cuda", (1,)).device_type == "npu"
    dist.destroy_process_group()


def patches():
    assert [found for pair in PATCHES if (found := misfit(*pair))] == []


for part in (
    patches,
    devices,
    tensors,
    randomness,
    training,
    checkpoints,
    compilers,
    profiling,
    nccl,
):
    part()
