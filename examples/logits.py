"""Work with logits directly: explore the likeliest next tokens in forks of one prompt, then rewind."""

import sys

import pyllm

model = pyllm.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
tokenizer = model.tokenizer
prompt = tokenizer.encode("My favourite animal is the", add_special=True)

with model.context() as context:
    logits = context.decode(prompt)[0]
    for first in logits.argsort()[::-1][:3]:
        context.fork(0, 1)  # Sequence 1 now shares the prompt's memory with sequence 0.
        tokens = [int(first)]
        for _ in range(6):
            tokens.append(int(context.decode(tokens[-1:], seq=1)[0].argmax()))
        print(f"logit {logits[first]:.2f}: {tokenizer.decode(tokens)!r}")

    context.rewind(seq=1, length=len(prompt) - 1)
    again = context.decode(prompt[-1:], seq=1)[0]
    print("Same logits after rewinding:", (again == logits).all())
