from foothill._torch_npu.profiler.dynamic_profile import init, set_state, start, step
