from foothill._torch_npu.distributed.hccl import ProcessGroupHCCL
