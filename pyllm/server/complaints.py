"""From pydantic's complaints about a body to one sentence, which names the place as the client wrote it."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from pyllm.server.failures import Failure

_REASONS = {
    "missing": "this field is required",
    "extra_forbidden": "this server does not support this field",
    "literal_error": "this server supports only {expected}",
    "union_tag_invalid": "this server does not support the type {tag!r:.100} here, only {expected_tags}",
    "union_tag_not_found": 'it needs a "type"',
}


def explained(error: ValidationError, body: Any) -> Failure:
    """Of the complaints about a field that can take several forms, the one that got furthest says most."""
    problems = error.errors(include_url=False, include_input=False)
    problems = [each for each in problems if each["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(problems, key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
    steps = [*_steps(body, problem["loc"]), *(problem["loc"][-1:] if problem["type"] == "missing" else ())]
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in steps).removeprefix(".")
    template = _REASONS.get(problem["type"])
    reason = template.format(**problem.get("ctx", {})) if template else problem["msg"]
    return Failure(f"{place or 'the body'}: {reason}", param=place or None)


def _steps(value: Any, location: Sequence[int | str]) -> Iterator[int | str]:
    """The keys and indices among the steps. The others name the form that was tried, such as the object's type."""
    kind = None
    for step in location:
        if isinstance(value, dict) and step == value.get("type") != kind:
            kind = step
        elif value.get(step) is not None if isinstance(value, dict) else isinstance(value, list) and type(step) is int:
            value, kind = value[step], None
            yield step
