# Units that compare nearby pixels, at the size of the paper's FlyNet 10d.
model: {name: FlyNet, encoder: local, expansion: 10}
data: {name: RotationMNIST}
recipe: {optimizer: adam, lr: 0.6, schedule: linear, warmup_steps: 30, epochs: 3, batch_size: 128}
