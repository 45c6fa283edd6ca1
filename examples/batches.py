"""Complete several prompts together. Each gets the same tokens as it would alone, in less time."""

import sys

import pyllm

model = pyllm.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")

prompts = [f"The capital of {country} is" for country in ["France", "Japan", "Kenya", "Peru"]]
for prompt, completion in zip(prompts, model.generate(prompts, max_tokens=8, temperature=0), strict=True):
    print(f"{prompt}: {completion.text!r}")
