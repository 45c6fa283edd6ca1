"""Steer a model with the difference between its hidden states for two texts."""

import sys

import pyllm

model = pyllm.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")

happy, sad = (
    model.hidden_states(f"I feel {mood}")[1:, 1:].mean(axis=1)  # The first token's state is unlike any other.
    for mood in ("wonderful, happy, joyful and delighted", "terrible, sad, miserable and hopeless")
)
middle = len(happy) // 2
cheer = model.load_control_vector({middle: happy[middle] - sad[middle]})

for scale in (-1.5, 0, 1.5):
    story = model.generate("When I woke up today, I felt", max_tokens=20, temperature=0, lora={cheer: scale})
    print(f"{scale:+.1f}: {story.text!r}")
