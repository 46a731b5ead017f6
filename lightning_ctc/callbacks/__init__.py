"""The Lightning callbacks and their parts. Import them from ``lightning_ctc``."""
