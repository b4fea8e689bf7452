"""The linear algebra of closed-form read-outs. It takes and returns tensors, and knows nothing of models."""
