"""The SGLang plugin. Only this package imports SGLang."""

LOAD_FORMAT = "rfork"


def register() -> None:
    """Add the load format. SGLang calls this in each of its processes, whatever the format, and logs any error."""
    from rfork.sglang import choice

    choice.install()
