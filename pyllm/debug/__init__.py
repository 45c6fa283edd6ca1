"""Looking at how the core performs."""
