# A full hash for each rotation under a fixed read-out. CRWN keeps only a diagonal of it.
model: {name: TGSH, expansion: 10, hash_size: 32, hash_penalty: 0.001}
data: {name: RotationMNIST}
recipe: {optimizer: adam, lr: 0.001, schedule: linear, warmup_steps: 30, steps: 1000, loss: square}
