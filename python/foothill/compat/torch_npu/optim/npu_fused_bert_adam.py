from foothill._torch_npu.optim.bert_adam import NpuFusedBertAdam
