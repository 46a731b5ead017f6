"""Lightning's hooks. Import the callbacks from ``lightning_ctc``."""
