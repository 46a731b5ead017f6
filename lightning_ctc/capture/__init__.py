"""Gets both domains' features, logits and labels out of the user's own training step."""
