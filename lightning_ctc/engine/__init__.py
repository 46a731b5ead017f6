"""One run of adaptation: its recipe, its training step, and what it stores."""
