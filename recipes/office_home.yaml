# CDAN+E with the settings that its authors published for ResNet-50. Not run in full.
#   lightning-ctc fit --config recipes/office_home.yaml --source OfficeHome/Art --target OfficeHome/Clipart --output runs/a2c
# Unlike in their code, the discriminator's rate does not decay, the entropy weights are detached, the bottleneck has
# BatchNorm and ReLU, and testing uses one crop.
backbone: resnet50.tv_in1k
image_size: 224
bottleneck: 256
batch_size: 36
num_workers: 4
optimizer: sgd
lr: 0.01
backbone_lr_factor: 0.1
weight_decay: 0.001
checkpoint_every: 1000
trainer:
  max_steps: 50000
adaptation:
  prior: null  # As published. Remove this line for class weights and the correction.
  losses:
    - class_path: lightning_ctc.CDAN
      init_args:
        mapping: random
        discriminator:
          class_path: lightning_ctc.Discriminator
          init_args: {in_features: 1024, hidden_units: 1024, batch_norm: false, dropout: 0.5}
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.01, momentum: 0.9, nesterov: true, weight_decay: 0.001}
