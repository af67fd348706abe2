"""Looking at a model: traces, costs and metrics."""
