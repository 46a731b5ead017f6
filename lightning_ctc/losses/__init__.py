"""The adaptation losses. Import them from ``lightning_ctc``."""
