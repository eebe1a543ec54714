"""Runs programs written for Ascend NPUs, unchanged, on an ordinary CPU."""
