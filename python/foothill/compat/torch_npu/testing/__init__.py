"""Upstream's helpers for tests."""
