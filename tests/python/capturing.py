import torch


def captured(function, **options):
    """A graph of what `function` does, and its result."""
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        assert torch.npu.is_current_stream_capturing()
        result = function()
    assert not torch.npu.is_current_stream_capturing()
    return graph, result
