"""Writes a release's files. Run it with that release, in the folder that is named for it."""

import npugraph_ex
import torch
import torch_npu
import torchair
from mindiesd.utils import ParametersInvalid, get_platform
from torch_npu import profiler
from torch_npu.contrib.function import dropout_with_byte_mask
from torch_npu.contrib.module import DropoutWithByteMask, NpuDropPath

import foothill

model = torch.nn.Sequential(torch.nn.Linear(4, 2, bias=False), NpuDropPath(0.25)).npu()
torch.nn.init.ones_(model[0].weight)
model[0].weight.grad = torch.ones_like(model[0].weight)
optimiser = torch_npu.optim.NpuFusedAdamW(model.parameters(), lr=0.125, weight_decay=0)
optimiser.step()
scaler = torch.npu.amp.GradScaler(8.0)
nested, flat = torchair.CompilerConfig(), npugraph_ex.CompilerConfig()
nested.debug.aclgraph.static_capture_size_limit = flat.capture_limit = 7

nz = torch_npu.npu_format_cast(torch.arange(35.0).view(5, 7).half().to("npu:1"), 29)
states = [each.state_dict() for each in (model, optimiser, scaler)]
torch.save({"nz": nz, "view": nz.t()[3:], "states": states}, "state.pt")
torch.save([torch_npu.Format.ND, DropoutWithByteMask(0.25)], "safe.pt")
objects = {
    "training": (model, optimiser, scaler),
    "lamb": torch_npu.optim.NpuFusedLamb(model.parameters(), adam=True),
    "configs": (nested, flat),
    "activities": [profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
    "experimental": profiler._ExperimentalConfig(profiler.ProfilerLevel.Level1, l2_cache=True),
    "quantized": foothill.quantize(torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6] * 4), "mxfp4"),
    "errors": (ParametersInvalid("why"), foothill.HazardError("why")),
    "enums": (torch.npu.CubeMathType.USE_HF32, get_platform.NPUDevice.A3),
    "functions": (dropout_with_byte_mask, torch.npu.synchronize, torch_npu.get_npu_format),
    "autocast": torch.npu.amp.autocast,
}
torch.save(objects, "objects.pt")
