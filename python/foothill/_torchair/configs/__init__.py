"""The graph compiler's options."""
