"""Fuses chains of elementwise operators and reductions into loops, which `_C.FusedLoop` runs."""
