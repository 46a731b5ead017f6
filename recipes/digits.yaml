# For recipes/digits.py: the default recipe. To use CDAN+E, add: --trainer.callbacks.losses+=lightning_ctc.CDAN
seed_everything: 0
trainer:
  max_steps: 4000
  devices: 1
  logger: false
  enable_checkpointing: false
  callbacks:
    - class_path: lightning_ctc.DomainAdaptation
