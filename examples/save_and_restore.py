"""Read a document once, save the sequence, and go on from the file in another context."""

import sys
import tempfile
from pathlib import Path

import pyllm

model = pyllm.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
document = model.tokenizer.encode("The key is under the third flowerpot.", add_special=True)
question = model.tokenizer.encode(" Where is the key?")

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "document.state")
    with model.context() as context:
        context.decode(document, logits="none")
        context.save(path)
        expected = context.decode(question)

    with model.context() as context:  # This could be another process, on another day.
        context.restore(path)
        print(f"Restored {context.length()} tokens. Same logits:", (context.decode(question) == expected).all())
