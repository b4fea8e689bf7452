# local-10d without task labels: a router weighs the contexts for each image on its own.
strategy: {name: CRWN, router: true, eval_mb_size: 512}
model: {name: FlyNet, encoder: local, expansion: 10}
data: {name: RotationMNIST}
recipe: {optimizer: adam, lr: 0.6, schedule: linear, warmup_steps: 30, epochs: 3, batch_size: 128}
evaluate: current
