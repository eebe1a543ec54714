"""The paths by which pickles name our classes and functions."""
