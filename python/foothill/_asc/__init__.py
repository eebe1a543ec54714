"""The front end of the kernel language. The machine that it drives is in src/aicore."""
