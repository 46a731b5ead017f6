"""``python -m lightning_ctc``, which is what ``torchrun -m`` needs."""

from lightning_ctc.app.cli import main

if __name__ == "__main__":
    main()
