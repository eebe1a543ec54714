from foothill._pickles.upstream_paths import defined_in


@defined_in("mindiesd.utils.exception")
class ParametersInvalid(Exception):
    """An argument of a `mindiesd` function is wrong."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = f"[MIE06E000001] Parameters invalid. {message}"

    def __str__(self) -> str:
        return self.message
