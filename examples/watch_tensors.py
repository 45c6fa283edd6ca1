"""Watch tensors while the model runs, and change one."""

import sys

import numpy as np

import pyllm

model = pyllm.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
prompt = model.tokenizer.encode("The capital of France is", add_special=True)


def show(activation: pyllm.Activation) -> None:
    print(f"{activation.name}: shape {activation.values.shape}, largest {np.abs(activation.values).max():.3g}")


with model.context(on_eval=show, eval_names="blk.*.attn_out") as context:
    before = context.decode(prompt)

# An array that the callback returns replaces the tensor.
with model.context(on_eval=lambda activation: np.zeros_like(activation.values), eval_names="blk.0.attn_out") as context:
    after = context.decode(prompt)

print(f"Without the first layer's attention, logits move by up to {np.abs(after - before).max():.3g}")
