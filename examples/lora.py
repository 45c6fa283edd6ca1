"""Apply a LoRA adapter to some requests and not to others. Run it as: lora.py MODEL ADAPTER"""

import sys

import pyllm

model = pyllm.load(sys.argv[1])
adapter = model.load_lora(sys.argv[2])  # A GGUF adapter, a PEFT folder or "org/repo".

for scale in (0, 0.5, 1):
    completion = model.generate("Once upon a time", max_tokens=16, temperature=0, lora={adapter: scale})
    print(f"{scale:.1f}: {completion.text!r}")
