"""The graph compiler: Dynamo and AOTAutograd capture a graph, and passes here rewrite it."""
