# FlyNet with 20 units for each pixel.
name: flynet-20d
strategy: {name: CRWN}
model: {name: FlyNet, expansion: 20}
data: {name: RotationMNIST}
recipe: {optimizer: rmsprop, lr: 0.01, steps: 1000, batch_size: 128}
published: 94.74
published_deviation: 0.07
