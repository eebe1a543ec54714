"""Compares a patch with the function that it wraps."""

import inspect


def misfit(original, replacement):
    """The parameters of the two, if the replacement assumes any that the original lacks."""
    theirs = list(inspect.signature(original).parameters.values())
    _, *ours = inspect.signature(replacement).parameters.values()
    named = [each.name for each in ours if each.kind <= each.POSITIONAL_OR_KEYWORD]
    rest = {each.kind for each in ours if each.name not in named}
    is_passed_on = all(
        (each.VAR_KEYWORD if each.kind >= each.KEYWORD_ONLY else each.VAR_POSITIONAL) in rest
        for each in theirs[len(named) :]
    )
    fits = named == [each.name for each in theirs[: len(named)]] and is_passed_on
    return None if fits else (ours, theirs)
