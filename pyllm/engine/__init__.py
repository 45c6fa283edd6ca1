"""Loading models, running them in contexts, and generating text."""
