"""Keeps our wrappers out of the tracebacks that users see."""


def drop_own_frame(error: BaseException) -> None:
    """For a wrapper's `except` block, before a bare `raise`, which does not add the frame again."""
    if trace := error.__traceback__:
        BaseException.with_traceback(error, trace.tb_next)
