"""Users' subclasses of our models, as they were written against the first release."""

import torch
from support import blobs, same_state

import crwn_avalanche as crwn

X, Y = torch.randn(30, 12, generator=torch.Generator().manual_seed(0)), torch.arange(30) % 3


class Squared(crwn.ClosedFormNet):
    def __init__(self, input_shape=12, num_classes=3, seed=0):
        super().__init__(input_shape, num_classes, units=20, encoder="gaussian", seed=seed)

    def hidden(self, features):
        return super().hidden(features).square()


class Album(crwn.FlyNet):
    def __init__(self):
        super().__init__(12, 6)
        self.images, self.held = ["mine"], ["mine too"]


def test_a_closed_form_subclass_gets_no_argument_that_it_does_not_take(tmp_path):
    crwn.save(model := Squared(), tmp_path)
    assert type(crwn.load(tmp_path)) is Squared and model.dependent_defaults({}) == {}


def test_its_own_hidden_layer_is_summed_and_sums_can_be_absorbed():
    fitted, by_hand = Squared(), Squared()
    fitted.partial_fit(X, Y)
    sums = by_hand.new_sums()
    sums.add(by_hand.hidden(by_hand.encode(X)), Y)
    by_hand.absorb(sums)
    assert same_state(fitted, by_hand) and fitted.readout.any()


def test_everyday_names_are_left_to_subclasses(tmp_path):
    strategy = crwn.CRWN(model=Album(), train_steps=1, evaluator=None)
    strategy.train(blobs().train_stream[0])
    strategy.save(tmp_path)
    assert (strategy.model.images, strategy.model.held) == (["mine"], ["mine too"])
