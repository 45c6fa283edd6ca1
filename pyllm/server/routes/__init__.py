"""One module for each API. It turns a request into the engine's terms, and the results back."""

from pyllm.server.routes import about, anthropic, chat, completions, embeddings, page, responses, tokens

ROUTERS = [each.router for each in (about, anthropic, chat, completions, embeddings, page, responses, tokens)]
