"""Lets Dynamo trace the launch of a Triton kernel."""

import sys
from typing import Any

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import TritonKernelVariable

from foothill._torch.patching import Function, patch


def install() -> None:
    patch(VariableBuilder, "_wrap", _recognise_kernel)


def _recognise_kernel(original: Function, self: Any, value: Any) -> Any:
    """Dynamo knows a kernel only beside a GPU. Making `has_triton` true would change Inductor."""
    runtime = sys.modules.get("triton.runtime")
    if runtime is None or not issubclass(type(value), (runtime.JITFunction, runtime.Autotuner)):
        return original(self, value)
    self.install_guards(GuardBuilder.ID_MATCH)
    return TritonKernelVariable(value, None, None, source=self.source)
