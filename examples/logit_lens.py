"""The logit lens: what the model would say if it stopped after each block."""

import sys

import pyllm

model = pyllm.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
states = model.hidden_states("The capital of France is")[1:, -1]  # [blocks, width], for the last token

# In place of the last block's output, each of them goes through the final norm and the output matrix.
with model.context(on_eval=lambda seen: states[seen.positions], eval_names=f"blk.{len(states) - 1}.out") as context:
    logits = context.decode([0] * len(states), logits="all")

for block, row in enumerate(logits):
    print(f"after block {block}: {model.tokenizer.decode([int(row.argmax())])!r}")
