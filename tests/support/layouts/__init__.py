"""The folders, as published, of the families that transformers cannot write. Each is made from a GGUF fixture."""
