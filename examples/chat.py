"""A conversation of two turns. The second reuses what the first computed."""

import sys

import pyllm

model = pyllm.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")

messages = []
for question in ["What is the capital of France?", "Name a museum there."]:
    messages.append({"role": "user", "content": question})
    reply = model.chat(messages, max_tokens=32, temperature=0)
    messages.append({"role": "assistant", "content": reply.text})
    print(f"> {question}\n{reply.text}")
    print(f"({reply.usage.cached_tokens} of {reply.usage.prompt_tokens} prompt tokens were cached)\n")
