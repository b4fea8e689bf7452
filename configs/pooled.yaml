# The most accurate config: two layers of pooled random filters. Encoding takes most of its time.
model: {name: FlyNet, encoder: pooled, expansion: 15}
data: {name: RotationMNIST}
recipe: {optimizer: adam, lr: 0.5, schedule: linear, warmup_steps: 30, epochs: 3, batch_size: 128}
evaluate: current
