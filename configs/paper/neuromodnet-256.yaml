# NeuroModNet with two hidden layers of 256 units.
name: neuromodnet-256
strategy: {name: CRWN}
model: {name: NeuroModNet, width: 256}
data: {name: RotationMNIST}
recipe: {optimizer: rmsprop, lr: 0.01, steps: 1000, batch_size: 128}
published: 90.59
published_deviation: 0.06
