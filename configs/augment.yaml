# The paper's FlyNet 10d on eight augmentations of MNIST.
model: {name: FlyNet, expansion: 10}
data: {name: AugmentMNIST}
recipe: {optimizer: rmsprop, lr: 0.01, steps: 1000, batch_size: 128}
