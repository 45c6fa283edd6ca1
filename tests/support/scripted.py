"""A model whose every reply is known."""

import numpy as np

from tests.support.models import write_gguf
from tests.support.vocabulary import IM_END, TOKENS, USER_DEFINED, bpe_metadata

THOUGHT, ANSWER = "Let me see.", "It is 17 degrees. <img src=x onerror=alert(1)>"
_ANSWER = ["@answer", "It is", " 17", " degrees.", " <img src=x onerror=alert(1)>"]
_THINKING = ["@think", "<think>", "Let me", " see.", "</think>", "It is"]
_CALL = ["@call", "Checking.", "<tool_call>", '{"name": "weather", ', '"arguments": {"city": ', '"Par', 'is"}}']
_CALL += ["</tool_call>"]
_TEMPLATE = """
{%- if tools %}Call these in <tool_call></tool_call>, with "name" and "arguments": {{ tools | tojson }}{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}:
  {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
  {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant:
  {{- "@think" if enable_thinking else "@call" if tools and messages[-1].role != "tool" else "@answer" }}
{%- endif %}"""


def write_scripted(path):
    """Each token decides the next, and the template's last token starts one of three scripts."""
    words = list(dict.fromkeys(_ANSWER + _THINKING + _CALL))
    metadata, size, width = bpe_metadata(chat_template=_TEMPLATE), len(TOKENS) + len(words), 320
    metadata["tokenizer.ggml.tokens"] += words
    metadata["tokenizer.ggml.token_type"] += [USER_DEFINED] * len(words)
    successors = np.full(size, IM_END)
    for script in (_ANSWER, _THINKING, _CALL):
        ids = [len(TOKENS) + words.index(word) for word in script]
        successors[ids[:-1]] = ids[1:]
    output = np.zeros((size, width), np.float32)
    output[successors, range(size)] = 2
    tensors = {"token_embd.weight": np.eye(size, width, dtype=np.float32), "output.weight": output}
    tensors |= {"blk.0.attn_output.weight": np.zeros((width, 64), np.float32)}
    tensors |= {"blk.0.ffn_down.weight": np.zeros((width, 96), np.float32)}
    return write_gguf(
        path, layers=1, width=width, vocab_size=size, context_length=2048, metadata=metadata, tensors=tensors
    )
