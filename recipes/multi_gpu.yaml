# The default recipe on every GPU of a machine. Not yet run on GPUs.
#   lightning-ctc fit --config recipes/multi_gpu.yaml --source DIR --target DIR --output runs/big
backbone: resnet50.a1_in1k
batch_size: 32  # For each GPU and each domain.
num_workers: 4
checkpoint_every: 1000
trainer:
  accelerator: cuda
  devices: -1
  strategy: ddp
  sync_batchnorm: true
  precision: bf16-mixed
  max_steps: 10000
