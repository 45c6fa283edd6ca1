"""The formats of tool calls, one family a file."""

from pyllm.text.replies.call_format import CallFormat
from pyllm.text.replies.formats.deepseek import DeepSeekV3, DeepSeekV31
from pyllm.text.replies.formats.gemma import FunctionGemma, Gemma4
from pyllm.text.replies.formats.glm import Glm
from pyllm.text.replies.formats.granite import Granite
from pyllm.text.replies.formats.harmony import Harmony
from pyllm.text.replies.formats.hermes import Hermes
from pyllm.text.replies.formats.kimi import Kimi
from pyllm.text.replies.formats.llama import Llama3
from pyllm.text.replies.formats.mistral import Mistral, MistralList, MistralWithIds
from pyllm.text.replies.formats.qwen_xml import QwenXml

# In the order in which they are looked for: a format comes before any whose signs its templates have too.
FORMATS: dict[str, CallFormat] = {
    "harmony": Harmony(),
    "gemma-4": Gemma4(),
    "functiongemma": FunctionGemma(),
    "qwen-xml": QwenXml(),
    "glm": Glm(),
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
    return next((format for format in FORMATS.values() if format.is_used_by(source)), None)
