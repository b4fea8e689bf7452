# For LightningCLI: three rotations of the MNIST sample inside the package.
#     python -m crwn_avalanche.lit fit --config sample.yaml
seed_everything: 0
model:
  model:
    class_path: crwn_avalanche.FlyNet
    init_args: {encoder: local}
data:
  benchmark:
    class_path: crwn_avalanche.RotationMNIST
    init_args: {n_experiences: 3, sample: true}
trainer:
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {save_last: true}
