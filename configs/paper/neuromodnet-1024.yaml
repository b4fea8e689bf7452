# NeuroModNet with two hidden layers of 1024 units.
name: neuromodnet-1024
strategy: {name: CRWN}
model: {name: NeuroModNet, width: 1024}
data: {name: RotationMNIST}
recipe: {optimizer: rmsprop, lr: 0.01, steps: 1000, batch_size: 128}
published: 93.51
published_deviation: 0.06
