# No pretraining and no replay: ridge regression on filters drawn from the first task's images.
strategy: ClosedForm
model: {name: ClosedFormNet, encoder: patches}
data: {name: SplitClasses, source: CIFAR100, n_experiences: 10, scenario: class, order_seed: 1993}
