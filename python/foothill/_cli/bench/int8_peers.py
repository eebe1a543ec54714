"""Other libraries' int8 matmuls, with packed weights and one scale for the activations."""

import platform
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from foothill._cli.bench.measure import Call, contenders
from foothill._torch import cpu_kernels


def _onednn(
    a: torch.Tensor, b: torch.Tensor, step: float, scale: torch.Tensor, gelu: bool
) -> dict[str, Call]:
    if platform.machine() != "x86_64":
        return {}
    packed = torch.ops.onednn.qlinear_prepack(b.T.contiguous(), list(a.shape))
    zeros = torch.zeros(b.size(1), dtype=torch.int64)
    unsigned = (a.int() + 128).to(torch.uint8)
    activation: tuple[str, list[float], str] = ("gelu", [], "none") if gelu else ("none", [], "")

    def call(x: torch.Tensor, zero: int, dtype: torch.dtype) -> Call:
        return lambda: torch.ops.onednn.qlinear_pointwise(
            x, step, zero, packed, scale, zeros, None, 1.0, 0, dtype, *activation
        )

    return {
        "oneDNN": call(unsigned, 128, torch.float32),
        "oneDNN, bf16 out": call(unsigned, 128, torch.bfloat16),
        "oneDNN, signed": call(a, 0, torch.bfloat16),
    }


def _tuned_onednn(
    a: torch.Tensor, b: torch.Tensor, step: float, scale: torch.Tensor, gelu: bool
) -> dict[str, Call]:
    """On most CPUs some forms run a reference kernel, whose one call can take half an hour."""
    small = torch.ones(32, 256, dtype=torch.int8), torch.ones(256, 256, dtype=torch.int8)
    tuned = contenders(_onednn(*small, step, torch.ones(256), gelu))
    return {name: call for name, call in _onednn(a, b, step, scale, gelu).items() if name in tuned}


def _onnx_model(
    a: torch.Tensor, b: torch.Tensor, scale: torch.Tensor, step: float, gelu: bool
) -> bytes:
    """The dequantise, multiply pattern that both runtimes turn into one integer kernel."""
    from onnx import TensorProto, helper, numpy_helper

    constants = {
        "step": torch.tensor(step),
        "zero": torch.tensor(128, dtype=torch.uint8),
        "b": b,
        "scale": scale,
        "zeros": torch.zeros(b.size(1), dtype=torch.int8),
    }
    nodes = [
        helper.make_node("DequantizeLinear", ["a", "step", "zero"], ["left"]),
        helper.make_node("DequantizeLinear", ["b", "scale", "zeros"], ["right"], axis=1),
        helper.make_node("MatMul", ["left", "right"], ["product"]),
        helper.make_node("Gelu" if gelu else "Identity", ["product"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "matmul",
        [helper.make_tensor_value_info("a", TensorProto.UINT8, list(a.shape))],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [a.size(0), b.size(1)])],
        [numpy_helper.from_array(value.numpy(), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])
    return model.SerializeToString()


def _onnxruntime(model: Callable[[], bytes], unsigned: Any) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise spin through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model(), options, ["CPUExecutionProvider"])
    return lambda: torch.from_numpy(session.run(None, {"a": unsigned})[0])


def _openvino(model: Callable[[], bytes], unsigned: Any) -> Call:
    import openvino

    core = openvino.Core()
    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
    request = core.compile_model(core.read_model(model()), "CPU", options).create_infer_request()
    return lambda: torch.from_numpy(
        request.infer([unsigned], share_inputs=True, share_outputs=True)[0]
    )


def packed_peers(
    a: torch.Tensor, b: torch.Tensor, step: float, scale: torch.Tensor, gelu: bool
) -> dict[str, Call]:
    """ONNX Runtime and OpenVINO take part if they and `onnx` are installed."""
    peers = _tuned_onednn(a, b, step, scale, gelu)
    unsigned = (a.int() + 128).to(torch.uint8).numpy()
    for name, build in ("ONNX Runtime", _onnxruntime), ("OpenVINO", _openvino):
        try:
            peers[name] = build(lambda: _onnx_model(a, b, scale, step, gelu), unsigned)
        except ImportError:
            continue
        except RuntimeError:  # OpenVINO's, when it is held to fewer instructions than the CPU has.
            print(f"{name} has no kernel for this case, and is left out.", file=sys.stderr)
    return peers or eager_peers(a, b, step, scale, gelu)


def eager_peers(
    a: torch.Tensor, b: torch.Tensor, step: float, scale: torch.Tensor, gelu: bool
) -> dict[str, Call]:
    """PyTorch's operators, which pack nothing beforehand. Its float32 matmul can be the faster."""
    columns, factor = b.T.contiguous().T, step * scale
    floats = a.float(), b.float()

    def finish(sums: torch.Tensor) -> torch.Tensor:
        return (F.gelu(sums * factor) if gelu else sums * factor).half()

    peers: dict[str, Call] = {"PyTorch float32": lambda: finish(torch.mm(*floats))}
    if cpu_kernels.has_vnni():  # Without it, this is a plain loop.
        peers["PyTorch _int_mm"] = lambda: finish(cpu_kernels.int_mm(a, columns))
    return peers
