"""Making model files, and judging them: `convert`, `imatrix`, `quantize` and `perplexity`."""
