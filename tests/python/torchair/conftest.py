import pytest
import torch
import torchair


class Compiler:
    """Compiles with torchair's backend, and keeps the graphs that its passes made."""

    def __init__(self):
        self.graphs = []
        self.config = torchair.CompilerConfig()
        self.config.post_grad_custom_post_pass = lambda module, *_: self.graphs.append(module.graph)

    def __call__(self, function, dynamic=False, **options):
        backend = torchair.get_npu_backend(compiler_config=self.config, **options)
        return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)

    def operators(self, index=-1):
        """The names of the operators in a graph, without their namespaces and overloads."""
        targets = (node.target for node in self.graphs[index].nodes)
        return [t.overloadpacket.__name__ for t in targets if isinstance(t, torch._ops.OpOverload)]


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch._dynamo.reset()


@pytest.fixture
def compiler():
    return Compiler()
