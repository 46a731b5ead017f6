"""Adapts a model that is already trained. Import ``adapt_model`` from ``lightning_ctc``."""
