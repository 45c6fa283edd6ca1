"""Print a story as it is written."""

import sys

import pyllm

model = pyllm.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")

for chunk in model.generate("Once upon a time", max_tokens=48, temperature=0.8, seed=1, stop="\n\n", stream=True):
    print(chunk.text, end="", flush=True)
    if chunk.usage:
        print(f"\n({chunk.usage.completion_tokens} tokens, finish reason: {chunk.finish_reason})")
