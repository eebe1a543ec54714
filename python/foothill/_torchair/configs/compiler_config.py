"""`CompilerConfig`, in torchair's nested form and in npugraph_ex's flat one."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from foothill._pickles.upstream_paths import defined_in
from foothill._torchair.configs import option_groups
from foothill._torchair.configs.options import Group, choice, instance, switch


@defined_in("torchair.configs.compiler_config")
class CompilerConfig(Group):
    """The options of torchair's backend. docs/torchair.md says which have an effect."""

    def __init__(self) -> None:
        super().__init__(
            mode=choice("max-autotune", "reduce-overhead", "npugraph_ex"),
            post_grad_custom_pre_pass=instance(Callable),
            post_grad_custom_post_pass=instance(Callable),
            experimental_config=option_groups.ExperimentalOptions(),
            debug=option_groups.DebugOptions(),
            dump_config=option_groups.DumpOptions(),
            aclgraph_config=option_groups.AclGraphOptions(),
            aoe_config=option_groups.AoeOptions(),
            export=option_groups.ExportOptions(),
            fusion_config=option_groups.FusionOptions(),
            ge_config=option_groups.GeOptions(),
            inference_config=option_groups.InferenceOptions(),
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


@defined_in("npugraph_ex.configs.compiler_config", "CompilerConfig")
class FlatConfig(Group):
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
