"""Tiny stand-ins for the files and the hub's models that the manual names."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer

import pyllm
from tests.support.adapters import random_factors, write_adapter
from tests.support.encoders import scoring_head, write_bert
from tests.support.vocabulary import IM_END, write_bpe_files

HUB = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "my-model",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "my-model",
    "sentence-transformers/all-MiniLM-L6-v2": "embedder.gguf",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "reranker.gguf",
}
ANSWER = "Hello world!"

_WIDTH, _INNER, _LAYERS = 512, 256, 4  # Whole blocks of every quantized type.
_CALL = ["@call", "<tool_call>", '{"name":"get_weather","arguments":{"city":"Boston"}}', "</tool_call>"]
_TEMPLATE = """
{%- if tools %}Call these in <tool_call></tool_call>, with "name" and "arguments": {{ tools | tojson }}{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}: {{ message.content }}
  {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant:{% if tools and messages[-1].role != "tool" %}@call{% endif %}
{%- endif %}"""


def write_placeholders(folder):
    pyllm.convert(_write_model(folder / "my-model"), folder / "model.gguf")
    write_bert(folder / "embedder.gguf")
    write_bert(folder / "reranker.gguf", tensors=scoring_head())
    write_adapter(folder / "poet.gguf", random_factors({"blk.0.ffn_up": (_INNER, _WIDTH)}))
    for name in ("my-adapter", "adapters/terse"):
        _write_peft(folder / name)
    for name in ("lines.txt", "passages.txt", "piped.txt"):
        (folder / name).write_text("The Louvre is in Paris.\nBees make honey.\n")
    for name in ("calibration.txt", "test.txt"):
        (folder / name).write_text("The quick brown fox jumps over the lazy dog. " * 16)
    return folder


def _write_model(folder):
    """A Llama in which each token decides the next: it gives ANSWER or calls a tool, and always ends its turn."""
    write_bpe_files(folder, chat_template=_TEMPLATE)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(_CALL)
    tokenizer.save(str(folder / "tokenizer.json"))
    size, answer, call = tokenizer.get_vocab_size(), tokenizer.encode(ANSWER).ids, map(tokenizer.token_to_id, _CALL)
    successors = np.full(size, answer[0])
    for script in (answer, list(call)):
        successors[script] = [*script[1:], IM_END]
    output = np.zeros((size, _WIDTH))
    output[successors, range(size)] = 2

    random = np.random.default_rng(0)
    shapes = {f"self_attn.{letter}_proj": (_INNER, _WIDTH) for letter in "qkv"} | {"self_attn.o_proj": (_WIDTH, _INNER)}
    shapes |= {"mlp.gate_proj": (_INNER, _WIDTH), "mlp.up_proj": (_INNER, _WIDTH), "mlp.down_proj": (_WIDTH, _INNER)}
    # The embedding outweighs all that the blocks add.
    tensors = {"model.embed_tokens": 100 * np.eye(size, _WIDTH), "model.norm": np.ones(_WIDTH), "lm_head": output}
    for layer in range(_LAYERS):
        block = {name: random.normal(0, 0.02, shape) for name, shape in shapes.items()}
        block |= {"input_layernorm": np.ones(_WIDTH), "post_attention_layernorm": np.ones(_WIDTH)}
        tensors |= {f"model.layers.{layer}.{name}": values for name, values in block.items()}
    weights = {f"{name}.weight": values.astype(np.float16) for name, values in tensors.items()}
    save_file(weights, folder / "model.safetensors")

    config = {"model_type": "llama", "vocab_size": size, "max_position_embeddings": 8192, "eos_token_id": IM_END}
    config |= {"hidden_size": _WIDTH, "intermediate_size": _INNER, "num_hidden_layers": _LAYERS}
    config |= {"num_attention_heads": 4, "head_dim": _INNER // 4}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _write_peft(folder):
    folder.mkdir(parents=True)
    layer = "base_model.model.model.layers.1.mlp.up_proj"
    left, right = random_factors({layer: (_INNER, _WIDTH)}, rank=4)[layer]
    save_file({f"{layer}.lora_A.weight": right, f"{layer}.lora_B.weight": left}, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["up_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
