# Units that compare nearby pixels, 30 for each pixel.
model: {name: FlyNet, encoder: local, expansion: 30}
data: {name: RotationMNIST}
recipe: {optimizer: adam, lr: 0.4, schedule: linear, warmup_steps: 30, epochs: 3, batch_size: 128}
