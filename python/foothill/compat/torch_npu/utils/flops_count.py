from foothill._torch_npu.utils.flops_count import FlopsCounter
