"""The ways in which models set their reasoning apart, and where a prompt leaves them."""

import enum
from dataclasses import dataclass, replace

from pyllm.errors import TemplateError
from pyllm.text.chat import Chat
from pyllm.text.meter import LimitError


class Start(enum.Enum):
    """Where in its turn the model begins."""

    BEFORE_REASONING = enum.auto()
    IN_REASONING = enum.auto()
    AFTER_REASONING = enum.auto()
    # In a message that is being continued, the first blanks belong to the text.
    AMID_REASONING = enum.auto()
    AMID_ANSWER = enum.auto()


@dataclass(frozen=True)
class Reasoning:
    """Reasoning that stands between two markers at the start of a turn."""

    opener: str
    closer: str
    gap: str = ""
    """The blanks that a grammar puts after the closer."""
    label: str = ""
    """A word that follows the opener."""
    answer_tags: tuple[str, ...] = ()
    """The markers around the answer, if it has any."""
    is_requested: bool = False
    """Whether the model reasons like this only if the prompt describes the markers."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, self.closer, *self.answer_tags)

    @property
    def openers(self) -> tuple[str, ...]:
        """The opener as a grammar allows it. GLM breaks the line first."""
        return (self.opener, f"\n{self.opener}")

    @property
    def before_answer(self) -> str:
        """What a grammar puts between the closer and the answer."""
        return self.gap + "".join(self.answer_tags[:1])

    def start(self, prompt: str, continued: str) -> Start:
        """Where a prompt leaves the model. `continued` is the content of the message that it leaves open, if any."""
        if prompt.rstrip().endswith(self.opener + self.label):
            return Start.IN_REASONING
        if prompt.rstrip().endswith(self.closer):
            return Start.AFTER_REASONING
        if not continued.strip():
            return Start.BEFORE_REASONING
        before = prompt[: max(prompt.rfind(continued.strip()), 0)]
        was_opened = continued.lstrip().startswith(self.opener) or before.rstrip().endswith(self.opener + self.label)
        return Start.AMID_REASONING if was_opened and self.closer not in continued else Start.AMID_ANSWER

    def with_gap_of(self, chat: Chat) -> "Reasoning":
        """With the blanks that the template writes between reasoning and an answer, if it writes reasoning."""
        turn = {"role": "assistant", "content": "The answer", "reasoning_content": "Hm", "thinking": "Hm"}
        try:
            text = chat.render([{"role": "user", "content": "Hi"}, turn], add_generation_prompt=False)
        except LimitError:
            raise
        except TemplateError:
            return self
        before = text.rpartition(turn["content"])[0]
        return replace(self, gap=before[len(before.rstrip()) :]) if before.rstrip().endswith(self.closer) else self


HARMONY_SIGNS = ("<|start|>", "<|channel|>", "<|message|>")
"""What shows a template to use gpt-oss's format, which is one of both reasoning and calls."""

# In the order in which they are looked for.
REASONING_FORMATS = {
    "granite-3.2": Reasoning("Here is my thought process:", "Here is my response:", "\n", is_requested=True),
    "granite-3.3": Reasoning("<think>", "</think>", answer_tags=("<response>", "</response>"), is_requested=True),
    "gemma-4": Reasoning("<|channel>", "<channel|>", label="thought"),
    "mistral": Reasoning("[THINK]", "[/THINK]"),
    "seed": Reasoning("<seed:think>", "</seed:think>"),
    "think": Reasoning("<think>", "</think>", "\n\n"),
}


def detect_reasoning(source: str, prompt: str) -> Reasoning | None:
    """The format that a template's source speaks of."""
    for reasoning in REASONING_FORMATS.values():
        if reasoning.is_requested:
            if all(marker in source and marker in prompt for marker in reasoning.markers):
                return reasoning
        elif reasoning.opener in source or reasoning.closer in source:
            return reasoning
    return None
