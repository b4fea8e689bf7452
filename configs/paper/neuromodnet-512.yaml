# NeuroModNet with two hidden layers of 512 units.
name: neuromodnet-512
strategy: {name: CRWN}
model: {name: NeuroModNet, width: 512}
data: {name: RotationMNIST}
recipe: {optimizer: rmsprop, lr: 0.01, steps: 1000, batch_size: 128}
published: 92.14
published_deviation: 0.05
