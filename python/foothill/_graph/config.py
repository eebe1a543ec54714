"""`CompilerConfig`, in torchair's nested form and in npugraph_ex's flat one."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from foothill._graph.options import (
    Group,
    Option,
    TopGroup,
    choice,
    file,
    folder,
    instance,
    integer,
    integers,
    switch,
    text,
)


class CompilerConfig(TopGroup):
    """The options of torchair's backend. docs/graph-mode.md says which have an effect."""

    def __init__(self) -> None:
        super().__init__(
            mode=choice("max-autotune", "reduce-overhead", "npugraph_ex"),
            post_grad_custom_pre_pass=instance(Callable),
            post_grad_custom_post_pass=instance(Callable),
            experimental_config=_experimental_options(),
            debug=_debug_options(),
            dump_config=Group(
                enable_dump=switch(),
                dump_path=folder(),
                dump_mode=choice("all", "input", "output"),
                dump_step=text(r"(\d+(-\d+)?(\||$))*", "0|2-5"),
                dump_layer=text(r"[\w/\\. ]*", "add_1 mm"),
                dump_data=choice("tensor", unimplemented=("stats",)),
                data_dump_stage=choice("optimized", "original"),
                quant_dumpable=switch(),
                dump_config_path=file(),
            ),
            aclgraph_config=Group(use_custom_pool=Option()),
            aoe_config=Group(
                aoe_mode=choice(None, "2"), work_path=folder(), aoe_config_file=file()
            ),
            export=Group(
                export_mode=choice(False, unimplemented=(True,)),
                export_path_dir=folder(),
                export_name=Option(),
                weight_name=Option(),
                inputs_name=Option(),
                experimental=Group(
                    enable_record_nn_module_stack=switch(),
                    auto_atc_config_generated=switch(),
                    enable_lite_export=switch(),
                ),
            ),
            fusion_config=Group(fusion_switch_file=file()),
            ge_config=Group(
                enable_single_stream=switch(),
                oo_level=choice("O3", "O1"),
                oo_constant_folding=choice(None, True, False),
                oo_dead_code_elimination=choice(None, True, False),
                export_compile_stat=choice("2", "0", "1"),
                aicore_num=Option(),
                optimization_switch=Option(),
            ),
            inference_config=Group(dynamic_gears_merge_policy=choice("zip", "product")),
        )


def _experimental_options() -> Group:
    return Group(
        frozen_parameter=switch(),
        keep_inference_input_mutations=switch(True),
        pattern_fusion_pass=switch(True),
        remove_noop_ops=switch(True),
        aot_config_enable_joint_graph=switch(),
        aot_config_output_loss_index=Option(0),
        cc_parallel_enable=switch(),
        enable_ref_data=switch(),
        enable_view_optimize=switch(True),
        jit_compile=choice("auto"),
        memory_efficiency=switch(),
        npu_fx_pass=switch(),
        static_model_ops_lower_limit=integer(None, -1),
        tiling_schedule_optimize=switch(),
        topology_sorting_strategy=choice("DFS", "BFS", "RDFS", "StableRDFS"),
        aclgraph=Group(
            _aclnn_static_shape_kernel=switch(),
            _aclnn_static_shape_kernel_build_dir=instance(str),
            _aclnn_static_shape_kernel_sym_index=integer(0, 0),
            _aclnn_static_shape_kernel_sym_value_range=integers(),
            _super_kernel_optimize=switch(),
            _super_kernel_optimize_options=instance(dict),
            _super_kernel_debug_options=instance(dict),
        ),
    )


def _debug_options() -> Group:
    return Group(
        graph_dump=Group(type=choice(None, "txt", "pbtxt", "py"), path=Option()),
        data_dump=Group(type=choice(None, "npy"), path=Option(), filter=instance(Callable)),
        fx_summary=Group(type=choice(None, "csv"), skip_compile=switch(True)),
        run_eagerly=switch(),
        deadlock_check=switch(),
        aclgraph=Group(
            disable_reinplace_input_mutated_ops_pass=switch(),
            disable_reinplace_inplaceable_ops_pass=switch(),
            disable_mempool_reuse_in_same_fx=switch(),
            clone_input=switch(True),
            enable_output_clone=switch(),
            remove_cat_ops=switch(True),
            static_capture_size_limit=integer(64, 1),
        ),
    )


_KERNELS = "experimental_config.aclgraph."
# Where each flat option lies in CompilerConfig. A leading "not " inverts it.
_NESTED = {
    "frozen_parameter": "experimental_config.frozen_parameter",
    "pattern_fusion_pass": "experimental_config.pattern_fusion_pass",
    "remove_noop_ops": "experimental_config.remove_noop_ops",
    "post_grad_custom_pre_pass": "post_grad_custom_pre_pass",
    "post_grad_custom_post_pass": "post_grad_custom_post_pass",
    "input_inplace_pass": "not debug.aclgraph.disable_reinplace_input_mutated_ops_pass",
    "inplace_pass": "not debug.aclgraph.disable_reinplace_inplaceable_ops_pass",
    "reuse_graph_pool_in_same_fx": "not debug.aclgraph.disable_mempool_reuse_in_same_fx",
    "dump_tensor_data": "dump_config.enable_dump",
    "data_dump_dir": "dump_config.dump_path",
    "data_dump_stage": "dump_config.data_dump_stage",
    "force_eager": "debug.run_eagerly",
    "deadlock_check": "debug.deadlock_check",
    "capture_limit": "debug.aclgraph.static_capture_size_limit",
    "clone_input": "debug.aclgraph.clone_input",
    "clone_output": "debug.aclgraph.enable_output_clone",
    "remove_cat_ops": "debug.aclgraph.remove_cat_ops",
    "use_graph_pool": "aclgraph_config.use_custom_pool",
    "static_kernel_compile": _KERNELS + "_aclnn_static_shape_kernel",
    "super_kernel_optimize": _KERNELS + "_super_kernel_optimize",
    "super_kernel_optimize_options": _KERNELS + "_super_kernel_optimize_options",
    "super_kernel_debug_options": _KERNELS + "_super_kernel_debug_options",
    "_vllm_aclnn_static_kernel_sym_index": _KERNELS + "_aclnn_static_shape_kernel_sym_index",
    "_vllm_aclnn_static_kernel_sym_range": _KERNELS + "_aclnn_static_shape_kernel_sym_value_range",
}


class FlatConfig(TopGroup):
    """The options of npugraph_ex's backend, which `torch.compile(options=...)` also names."""

    def __init__(self) -> None:
        nested = dict(CompilerConfig()._options())
        super().__init__(
            **{
                name: switch(True) if path.startswith("not ") else nested[path]
                for name, path in _NESTED.items()
            },
            mode=choice("npugraph_ex"),
            capture_error_mode=choice("global", "thread_local", "relaxed"),
            disable_static_kernel_compile_cache=switch(),
            force_recapture=switch(),
        )


Config = CompilerConfig | FlatConfig


def process_options(config: Config, kwargs: Mapping[str, Any]) -> None:
    """Sets the flat options in `kwargs["options"]`."""
    flat = config if isinstance(config, FlatConfig) else FlatConfig()
    for name, value in (kwargs.get("options") or {}).items():
        if name not in vars(flat):
            raise ValueError(f"Invalid option '{name}', allowed options: {sorted(vars(flat))}")
        setattr(flat, name, value)
        if isinstance(config, CompilerConfig) and name in _NESTED:
            _set_nested(config, name, value)


def with_options(config: Config, options: Mapping[str, Any] | None) -> Config:
    if options:
        config = copy.copy(config)
        process_options(config, {"options": options})
    return config


def nested(config: Config) -> CompilerConfig:
    """The form that the passes read."""
    if isinstance(config, CompilerConfig):
        return config
    result = CompilerConfig()
    result.mode = "npugraph_ex"
    for name in _NESTED:
        _set_nested(result, name, getattr(config, name).raw)
    return result


def _set_nested(config: CompilerConfig, name: str, value: Any) -> None:
    path = _NESTED[name]
    option = dict(config._options())[path.removeprefix("not ")]
    option.value = not value if path.startswith("not ") else value
