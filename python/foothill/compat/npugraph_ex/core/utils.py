from foothill._graph.log import logger
