"""The formats of tool calls, one family a file."""

from pyllm.text.replies.call_format import CallFormat
from pyllm.text.replies.formats.deepseek import DeepSeekV3, DeepSeekV31
from pyllm.text.replies.formats.granite import Granite
from pyllm.text.replies.formats.harmony import Harmony
from pyllm.text.replies.formats.hermes import Hermes
from pyllm.text.replies.formats.kimi import Kimi
from pyllm.text.replies.formats.llama import Llama3
from pyllm.text.replies.formats.mistral import Mistral, MistralList, MistralWithIds

# In the order in which they are looked for: a format comes before any whose signs its templates have too.
FORMATS: dict[str, CallFormat] = {
    "harmony": Harmony(),
    "hermes": Hermes(),
    "granite-3": Granite(),
    "llama-3": Llama3(),
    "mistral-ids": MistralWithIds(),
    "mistral": Mistral(),
    "mistral-list": MistralList(),
    "deepseek-v3": DeepSeekV3(),
    "deepseek-v3.1": DeepSeekV31(),
    "kimi-k2": Kimi(),
}


def detect_format(source: str) -> CallFormat | None:
    """The format in which a chat template writes calls, or asks for them."""
    source = source.replace('\\"', '"')
    return next((format for format in FORMATS.values() if all(sign in source for sign in format.signs)), None)
