"""The names of the low-precision recipes."""

_RECIPES = {
    "fp8_current_scaling": "fp8_current_scaling",
    "fp8_delayed_scaling": "fp8_delayed_scaling",
    "fp8": "fp8_delayed_scaling",
    "mxfp8": "mxfp8",
    "mxfp8_block_scaling": "mxfp8",
    "mxfp4": "mxfp4",
    "mxfp4_block_scaling": "mxfp4",
    "nvfp4": "nvfp4",
}


def canonical_recipe(caller: str, recipe: str) -> str:
    """The first name of a recipe that has several."""
    if not isinstance(recipe, str) or recipe not in _RECIPES:
        raise ValueError(
            f"{caller}: recipe must be one of {', '.join(_RECIPES)}, but got {recipe!r}"
        )
    return _RECIPES[recipe]
