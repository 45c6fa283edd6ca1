from tests.cli.conftest import cli, model, path, spawn

__all__ = ["cli", "model", "path", "spawn"]
