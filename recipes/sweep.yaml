# A wandb sweep over the distribution of CDAN's random matrices. Set the folders below, then:
#   wandb sweep recipes/sweep.yaml
# The metric rises with confidence. CDAN does not train on it, but MCC and the default recipe nearly do, so it cannot
# judge those. Check the winner against a run without adaptation, with `lightning-ctc compare`.
# Each run needs a folder of its own, so the shell adds wandb's run id.
method: grid
metric: {name: adapt/information, goal: maximize}
parameters:
  adaptation.losses.distribution:
    values: [uniform, gaussian, bernoulli]
command:
  - sh
  - -c
  - >-
    lightning-ctc fit --config=recipes/office31.yaml
    --source=office31/amazon/images --target=office31/webcam/images
    --trainer.logger=lightning.pytorch.loggers.WandbLogger
    --output=runs/$WANDB_RUN_ID "$@"
  - sweep
  - ${args}
