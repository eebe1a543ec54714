"""The groups within torchair's `CompilerConfig`. Upstream's pickles name a class for each."""

from collections.abc import Callable

from foothill._pickles.upstream_paths import defined_in
from foothill._torchair.configs.options import (
    Group,
    Option,
    choice,
    file,
    folder,
    instance,
    integer,
    integers,
    switch,
    text,
)


@defined_in("torchair.configs.experimental_config", "_AclGraphExperimentalConfig")
class AclGraphExperimentalOptions(Group):
    def __init__(self) -> None:
        super().__init__(
            _aclnn_static_shape_kernel=switch(),
            _aclnn_static_shape_kernel_build_dir=instance(str),
            _aclnn_static_shape_kernel_sym_index=integer(0, 0),
            _aclnn_static_shape_kernel_sym_value_range=integers(),
            _super_kernel_optimize=switch(),
            _super_kernel_optimize_options=instance(dict),
            _super_kernel_debug_options=instance(dict),
        )


@defined_in("torchair.configs.experimental_config", "_ExperimentalConfig")
class ExperimentalOptions(Group):
    def __init__(self) -> None:
        super().__init__(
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
            aclgraph=AclGraphExperimentalOptions(),
        )


@defined_in("torchair.configs.debug_config", "_Dump")
class GraphDumpOptions(Group):
    def __init__(self) -> None:
        super().__init__(type=choice(None, "txt", "pbtxt", "py"), path=Option())


@defined_in("torchair.configs.debug_config", "_DataDump")
class DataDumpOptions(Group):
    def __init__(self) -> None:
        super().__init__(type=choice(None, "npy"), path=Option(), filter=instance(Callable))


@defined_in("torchair.configs.debug_config", "_FxSummary")
class SummaryOptions(Group):
    def __init__(self) -> None:
        super().__init__(type=choice(None, "csv"), skip_compile=switch(True))


@defined_in("torchair.configs.debug_config", "_AclGraphDebugConfig")
class AclGraphDebugOptions(Group):
    def __init__(self) -> None:
        super().__init__(
            disable_reinplace_input_mutated_ops_pass=switch(),
            disable_reinplace_inplaceable_ops_pass=switch(),
            disable_mempool_reuse_in_same_fx=switch(),
            clone_input=switch(True),
            enable_output_clone=switch(),
            remove_cat_ops=switch(True),
            static_capture_size_limit=integer(64, 1),
        )


@defined_in("torchair.configs.debug_config", "_DebugConfig")
class DebugOptions(Group):
    def __init__(self) -> None:
        super().__init__(
            graph_dump=GraphDumpOptions(),
            data_dump=DataDumpOptions(),
            fx_summary=SummaryOptions(),
            run_eagerly=switch(),
            deadlock_check=switch(),
            aclgraph=AclGraphDebugOptions(),
        )


@defined_in("torchair.configs.dump_config", "_DataDumpConfig")
class DumpOptions(Group):
    def __init__(self) -> None:
        super().__init__(
            enable_dump=switch(),
            dump_path=folder(),
            dump_mode=choice("all", "input", "output"),
            dump_step=text(r"(\d+(-\d+)?(\||$))*", "0|2-5"),
            dump_layer=text(r"[\w/\\. ]*", "add_1 mm"),
            dump_data=choice("tensor", unimplemented=("stats",)),
            data_dump_stage=choice("optimized", "original"),
            quant_dumpable=switch(),
            dump_config_path=file(),
        )


@defined_in("torchair.configs.aclgraph_config", "_AclGraphConfig")
class AclGraphOptions(Group):
    def __init__(self) -> None:
        super().__init__(use_custom_pool=Option())


@defined_in("torchair.configs.aoe_config", "_AoeConfig")
class AoeOptions(Group):
    def __init__(self) -> None:
        super().__init__(aoe_mode=choice(None, "2"), work_path=folder(), aoe_config_file=file())


@defined_in("torchair.configs.export_config", "_ExperimentalConfig")
class ExportExperimentalOptions(Group):
    def __init__(self) -> None:
        super().__init__(
            enable_record_nn_module_stack=switch(),
            auto_atc_config_generated=switch(),
            enable_lite_export=switch(),
        )


@defined_in("torchair.configs.export_config", "_ExportConfig")
class ExportOptions(Group):
    def __init__(self) -> None:
        super().__init__(
            export_mode=choice(False, unimplemented=(True,)),
            export_path_dir=folder(),
            export_name=Option(),
            weight_name=Option(),
            inputs_name=Option(),
            experimental=ExportExperimentalOptions(),
        )


@defined_in("torchair.configs.fusion_config", "_FusionConfig")
class FusionOptions(Group):
    def __init__(self) -> None:
        super().__init__(fusion_switch_file=file())


@defined_in("torchair.configs.ge_config", "_GEConfig")
class GeOptions(Group):
    def __init__(self) -> None:
        super().__init__(
            enable_single_stream=switch(),
            oo_level=choice("O3", "O1"),
            oo_constant_folding=choice(None, True, False),
            oo_dead_code_elimination=choice(None, True, False),
            export_compile_stat=choice("2", "0", "1"),
            aicore_num=Option(),
            optimization_switch=Option(),
        )


@defined_in("torchair.configs.inference_config", "_InferenceConfig")
class InferenceOptions(Group):
    def __init__(self) -> None:
        super().__init__(dynamic_gears_merge_policy=choice("zip", "product"))
