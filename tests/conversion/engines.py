"""What pyllm and llama.cpp's programs make of one model."""

import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import pyllm
from pyllm.engine.network import Network
from pyllm.engine.opening import open_checkpoint

PROMPT = "the quick brown fox jumps over a lazy dog"


def outputs(source, lora=None):
    """The logits of the prompt or, from a model that has none, its embedding."""
    network = Network(open_checkpoint(source))
    with pyllm.load(source, threads=1, kv_type="f32", n_ctx=min(network.config.context_length, 256)) as model:
        ids = model.tokenizer.encode(PROMPT)
        if not network.has_logits:
            return model.embed([ids], normalize=False, pooling="mean")
        context = model.context(lora=lora and model.load_lora(lora))
        if isinstance(network.architecture, pyllm.nn.EncoderDecoder):
            context.encode(ids)
        return context.decode(ids, logits="all")


def _finished(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", timeout=1200)
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def run(*command):
    return _finished(*command).stdout


def llama_outputs(llama_tool, path, *options, prompt=PROMPT):
    """The logits of the prompt's last token."""
    exact = ["-c", 256, "-t", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup"]
    with tempfile.TemporaryDirectory() as folder:
        saving = ["--save-logits", "--logits-output-dir", folder]
        run(llama_tool("llama-debug"), "-m", path, "-p", prompt, *saving, *exact, *options)
        (saved,) = (each for each in Path(folder).glob("*.bin") if "tokens" not in each.name)
        return np.fromfile(saved, np.float32)


def llama_embedding(llama_tool, path, *options, prompt=PROMPT):
    return llama_outputs(llama_tool, path, "--embedding", "--embd-normalize", -1, *options, prompt=prompt)


def llama_perplexity(llama_tool, path, text, chunks, *options):
    """The perplexity on chunks of 512 tokens, and its standard error."""
    usual = ["-c", 512, "-b", 512, "--chunks", chunks, "-t", 2, "--no-warmup", "--no-escape"]
    done = _finished(llama_tool("llama-perplexity"), "-m", path, "-f", text, *usual, *options)
    figures = re.search(r"Final estimate: PPL = ([\d.]+) \+/- ([\d.]+)", done.stdout + done.stderr)
    return list(map(float, figures.groups()))
