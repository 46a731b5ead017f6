# For recipes/finetune.py. On GPUs: --trainer.accelerator=gpu --trainer.devices=8 --trainer.sync_batchnorm=true
seed_everything: 0
model:
  backbone: mobilenetv3_small_100.lamb_in1k
  classes: 10
trainer:
  accelerator: cpu
  devices: 2
  strategy: ddp
  max_steps: 300
  val_check_interval: 50
  check_val_every_n_epoch: null
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args: {project: lightning-ctc, offline: true}
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val_loss}
    - class_path: lightning_ctc.DomainAdaptation
      init_args:
        losses:
          - class_path: lightning_ctc.CTC
          - class_path: lightning_ctc.CDAN
            init_args: {mapping: random, distribution: uniform}
