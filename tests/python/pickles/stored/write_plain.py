"""Writes plain.pkl, with pickle alone. Run it with a release, in the folder named for it."""

import pickle

import asc
import torch
import torch_npu
import torchair
from torch_npu import optim, profiler

optimisers = {}
for name in (name for name in dir(optim) if name.startswith("NpuFused") and "Base" not in name):
    param = torch.tensor([[1.0, 2.0], [3.0, -4.0]]).npu().requires_grad_()
    param.grad = torch.tensor([[0.5, -1.0], [0.25, 2.0]]).npu()
    momentum = {"momentum": 0.5} if "SGD" in name or "RMS" in name else {}
    optimiser = getattr(optim, name)([param], lr=0.125, **momentum)
    optimiser.step()
    saved = pickle.dumps(optimiser)
    param.grad.copy_(torch.tensor([[-1.0, 0.5], [1.0, 0.125]]))
    optimiser.step()
    optimisers[name] = saved, param.tolist()

config = torchair.CompilerConfig()
config.mode = "reduce-overhead"
try:
    torch_npu._npu_quant_rms_norm()
except AttributeError as error:
    missing = error
objects = {
    "optimisers": optimisers,
    "backend": torchair.get_npu_backend(compiler_config=config),
    "properties": torch.npu.get_device_properties(0),
    "options": torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options(group_id="seven"),
    "counter": torch_npu.utils.FlopsCounter(),
    "missing": missing,
    "enums": [
        profiler.AiCMetrics.L2Cache,
        profiler.ExportType.Db,
        asc.float16,
        asc.TPosition.VECIN,
    ],
}
with open("plain.pkl", "wb") as file:
    pickle.dump(objects, file)
