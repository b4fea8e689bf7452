# One hash and one read-out, both trained, on upright MNIST: it has no state for each task.
model: {name: GSH, expansion: 10, hash_size: 32, readout_penalty: 0.001, hash_penalty: 0.001}
data: {name: RotationMNIST}
tasks: 1
recipe: {optimizer: adam, lr: 0.001, schedule: linear, warmup_steps: 30, steps: 1000, loss: square}
