"""What every other part uses. Nothing here imports torch."""
