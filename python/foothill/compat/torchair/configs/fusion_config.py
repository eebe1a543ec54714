from foothill._graph.option_groups import FusionOptions as _FusionConfig
