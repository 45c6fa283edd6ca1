"""Tiny vocabularies for generated models, as GGUF metadata and as Hugging Face files.

The byte-level one numbers the 256 bytes by their values, then has a few merged tokens, then ChatML's control tokens.
"""

import json

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def _byte_alphabet():
    stand_ins = map(chr, range(256, 512))
    return [letter if letter.isprintable() and letter != " " else next(stand_ins) for letter in map(chr, range(256))]


MERGES = ["Ġ t", "h e", "Ġt he", "i n", "e r", "Ġ a", "l l", "ll o", "H e", "He llo", "o r", "Ġ w", "Ġw or"]
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TOKENS = [*_byte_alphabet(), *(merge.replace(" ", "") for merge in MERGES), *CONTROLS]
VOCAB_SIZE = len(TOKENS)
END_OF_TEXT, IM_START, IM_END = map(TOKENS.index, CONTROLS)


def bpe_metadata(*, add_bos=False, chat_template=CHATML):
    """The byte-level vocabulary's GGUF keys. BOS is <|endoftext|> and EOS is <|im_end|>."""
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": list(TOKENS),
        "tokenizer.ggml.token_type": [CONTROL if token in CONTROLS else NORMAL for token in TOKENS],
        "tokenizer.ggml.merges": list(MERGES),
        "tokenizer.ggml.bos_token_id": END_OF_TEXT,
        "tokenizer.ggml.eos_token_id": IM_END,
        "tokenizer.ggml.add_bos_token": add_bos,
    }
    return metadata | ({"tokenizer.chat_template": chat_template} if chat_template else {})


def write_bpe_files(folder, *, add_bos=False, chat_template=CHATML):
    """Write the same vocabulary as tokenizer.json and tokenizer_config.json, and return the folder."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    ids = {token: token_id for token_id, token in enumerate(TOKENS) if token not in CONTROLS}
    tokenizer = Tokenizer(models.BPE(ids, [tuple(merge.split()) for merge in MERGES]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    if add_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", END_OF_TEXT)]
        )
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    if chat_template:
        config["chat_template"] = chat_template
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    return folder


def sentencepiece_metadata():
    """A SentencePiece vocabulary's GGUF keys: <unk>, <s> and </s>, the 256 bytes, then a few letters and words."""
    words = ["▁t", "he", "▁the", "ll", "llo", "He", "▁He", "▁Hello", "or", "▁w", "▁wor", "▁▁", *"▁Hdehlortw"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * len(words),
        "tokenizer.ggml.scores": [-float(rank) for rank in range(len(tokens))],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }


def wordpiece_metadata(tokens):
    """The GGUF keys of a BERT vocabulary, given as in vocab.txt. GGUF marks the tokens that start a word."""
    controls = {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"}
    return {
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.tokens": [t if t in controls else t[2:] if t.startswith("##") else "▁" + t for t in tokens],
        "tokenizer.ggml.token_type": [CONTROL if token in controls else NORMAL for token in tokens],
        "tokenizer.ggml.token_type_count": 2,
        "tokenizer.ggml.bos_token_id": tokens.index("[CLS]"),
        "tokenizer.ggml.seperator_token_id": tokens.index("[SEP]"),
        "tokenizer.ggml.unknown_token_id": tokens.index("[UNK]"),
    }


def write_vocabulary_gguf(path, metadata):
    """Write a GGUF file with no tensors, and return its path."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY if type(value) is bytes else kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
