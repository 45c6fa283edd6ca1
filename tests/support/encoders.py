"""Tiny seeded models that embed and score, and the modules of a sentence-transformers folder."""

import json
import string

import numpy as np
from safetensors.numpy import save_file

from tests.support.models import write_file
from tests.support.vocabulary import wordpiece_metadata

LETTERS = string.ascii_lowercase
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
CLS, SEP = WORDS.index("[CLS]"), WORDS.index("[SEP]")
WIDTH, POSITIONS = 32, 96


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, 0.3, shape).astype(np.float32)


def scoring_head(labels=1):
    shapes = {"cls.weight": (WIDTH, WIDTH), "cls.bias": (WIDTH,), "cls.output.weight": (labels, WIDTH)}
    return {name: normal(*shape) for name, shape in (shapes | {"cls.output.bias": (labels,)}).items()}


def write_bert(path, *, keys=None, tensors=None):
    """A GGUF file in which each letter is a token. None removes a key or a tensor."""
    values = {"context_length": POSITIONS, "block_count": 2, "embedding_length": WIDTH, "feed_forward_length": 64}
    values |= {"attention.head_count": 2, "attention.layer_norm_epsilon": 0.01, "pooling_type": 1, **(keys or {})}
    rows = {"token_embd": len(WORDS), "position_embd": POSITIONS, "token_types": 2}
    shapes = {f"{name}.weight": (count, WIDTH) for name, count in rows.items()} | {"token_embd_norm.weight": (WIDTH,)}
    block = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    block |= {
        "ffn_up": (64, WIDTH),
        "ffn_down": (WIDTH, 64),
        "attn_output_norm": (WIDTH,),
        "layer_output_norm": (WIDTH,),
    }
    shapes |= {f"blk.{layer}.{name}.weight": shape for layer in range(2) for name, shape in block.items()}
    biased = [name for name in shapes if name.startswith(("blk", "token_embd_norm"))]
    shapes |= {name.replace(".weight", ".bias"): shapes[name][:1] for name in biased}
    contents = {
        name: normal(*shape, seed=seed) + name.endswith("norm.weight")
        for seed, (name, shape) in enumerate(shapes.items())
    }
    metadata = {f"bert.{key}": value for key, value in values.items()} | wordpiece_metadata(WORDS)
    return write_file(path, "bert", metadata, contents | (tensors or {}))


def write_modules(folder, *modules):
    """Each module, after the Transformer, is its kind, its configuration and perhaps its tensors."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config, *tensors in modules:
        place = folder / f"{len(entries)}_{kind}"
        entries.append({"path": place.name, "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            place.mkdir(exist_ok=True)
            (place / "config.json").write_text(json.dumps(config))
        if tensors:
            save_file(tensors[0], place / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(entries))
    return folder
