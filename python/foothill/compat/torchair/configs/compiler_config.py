from foothill._graph.config import CompilerConfig
