"""Where scalars are written: metrics.jsonl, which is the record, and TensorBoard."""
