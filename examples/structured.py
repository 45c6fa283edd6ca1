"""Make a model answer in JSON that fits a schema, and weigh two answers against each other."""

import sys

import pyllm

model = pyllm.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
properties = {"city": {"type": "string", "maxLength": 20}, "is_capital": {"type": "boolean"}}
schema = {"properties": properties, "required": ["city", "is_capital"]}
question = {"role": "user", "content": "Name a city in France, and say in JSON whether it is the capital."}
print(ascii(model.chat([question], json_schema=schema).parsed))

cities = [" Paris", " Rome"]
for city, score in zip(cities, model.score("The capital of France is", cities), strict=True):
    print(f"{score:.2f}{city}")
