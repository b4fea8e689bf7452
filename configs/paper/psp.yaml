# PSP forgets: the published figure matches its learning accuracy, not its final accuracy.
name: psp
strategy: {name: PSP}
model: {name: PSPNet, width: 256, context: orthogonal}
data: {name: RotationMNIST}
recipe: {optimizer: rmsprop, lr: 0.0001, steps: 1000, batch_size: 128}
published: 96.16
published_deviation: 0.06
