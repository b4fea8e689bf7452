# Class-incremental Split MNIST in closed form: one pass, no task labels, no stored examples.
strategy: {name: ClosedForm}
model: {name: ClosedFormNet, encoder: pooled, expansion: 3, ridge: 30.0}
data: {name: SplitDigits}
