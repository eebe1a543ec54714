"""Foothill's own functions, which `foothill` exports."""
