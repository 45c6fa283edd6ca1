"""Ray gives its own start a fixed time, which a busy machine can miss."""

_ATTEMPTS = 3


def until_ray_starts(attempt):
    """`attempt` gives a result and the text of any failure. It is repeated after that failure, and after no other."""
    for _ in range(_ATTEMPTS):
        result, complaint = attempt()
        if "timed out during startup" not in complaint:
            break
    return result, complaint
