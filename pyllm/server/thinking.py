"""Templates have their own variables for how much a model reasons. This finds those that a request means."""

from typing import NamedTuple

from pyllm import Tokenizer
from pyllm.server.failures import Failure
from pyllm.server.wire import Json
from pyllm.text.chat import Chat
from pyllm.text.replies.reasoning import HARMONY_SIGNS, detect_reasoning

_SWITCHES = ("enable_thinking", "thinking")


class Effort(NamedTuple):
    reasons: bool | None
    """None leaves that to the template."""
    level: str | None = None
    is_demand: bool = True
    """Otherwise it is only for the models that can do as it says."""
    demands_level: bool = False

    @staticmethod
    def named(name: str | None) -> "Effort | None":
        return None if name is None else Effort(False) if name == "none" else Effort(True, name, demands_level=True)


def template_arguments(tokenizer: Tokenizer, options: Json, effort: Effort | None) -> Json:
    """The request's variables, and those for its effort. One that could have no effect is refused."""
    given: Json = options["template_args"]
    if not given and effort is None:
        return given
    chat = Chat(tokenizer, options.get("chat_template"), None, options.get("tools"), parse_special=False)
    names, source = chat.template.names, chat.source
    reasons = detect_reasoning(source, source) is not None or all(sign in source for sign in HARMONY_SIGNS)
    switches = [name for name in _SWITCHES if name in names]

    for name, value in given.items():
        # Clients switch reasoning off for every model, and one that never reasons does as they ask.
        if name not in names and not (name in _SWITCHES and value is False and not reasons):
            raise Failure(f"the chat template never uses {name[:100]!r}", param="chat_template_kwargs")
    given = {name: value for name, value in given.items() if name in names}

    if effort is None:
        return given
    own: Json = {} if effort.reasons is None else dict.fromkeys(switches, effort.reasons)
    if effort.level and "reasoning_effort" in names:
        own["reasoning_effort"] = effort.level
    if effort.is_demand and not own and (effort.reasons != reasons or effort.demands_level):
        ability = "always reasons, and its template has no setting for that" if reasons else "does not reason"
        raise Failure(f"this model {ability}", param="reasoning_effort")
    return given | own if effort.is_demand else own | given
