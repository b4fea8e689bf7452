# The upper bound: one dense network for each task. The paper does not give its recipe.
name: mtl
strategy: {name: MTL}
model: {name: MTLNet, width: 256}
data: {name: RotationMNIST}
recipe: {optimizer: rmsprop, lr: 0.001, steps: 1000, batch_size: 128}
published: 97.18
published_deviation: 0.06
