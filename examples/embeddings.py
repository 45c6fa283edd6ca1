"""Order some documents by how close their embeddings are to a question's."""

import sys

import pyllm

model = pyllm.load(sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2")

documents = ["The Louvre is in Paris.", "Bees make honey.", "Tokyo has many railway stations."]
cosines = model.embed(documents) @ model.embed("Where can I see the Mona Lisa?")
for index in cosines.argsort()[::-1]:
    print(f"{cosines[index]:+.3f} {documents[index]}")
