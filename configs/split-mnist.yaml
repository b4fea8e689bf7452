# Class-incremental Split MNIST in closed form: one pass, no task labels, no gradients.
strategy: {name: ClosedForm}
model: {name: ClosedFormNet, encoder: pooled, expansion: 3, ridge: 30.0}
data: {name: SplitDigits}
