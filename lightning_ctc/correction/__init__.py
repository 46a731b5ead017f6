"""What turns the model as it trains into the model as it ships. Import ``PriorCorrection`` from ``lightning_ctc``."""
