from foothill._profiler.dynamic import init, set_state, start, step
