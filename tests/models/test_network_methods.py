"""APER, SLCA, EASE and CODA-Prompt, against their formulas written out on a tiny transformer."""

import pytest
import torch
import torch.nn.functional as F
from networks import Transformer, photographs, timm_folder, transformers_folder
from support import evaluator, learn, same_state

import crwn_avalanche as crwn
from crwn_avalanche.models.networks.slca import _Draws

RECIPE = crwn.Recipe(optimizer="adam", lr=0.01, epochs=2, batch_size=16)
X, Y = photographs(6)


def stream():
    return crwn.SplitClasses((X, Y), 3, test=photographs(6, 3, seed=1), scenario="class", mean=0, std=1)


def strategy_for(cls, **options):
    model = cls((3, 8, 8), 6, **{"backbone": Transformer(), **options})
    return (crwn.ClosedForm if cls is crwn.APER else crwn.CRWN)(
        model=model, recipe=RECIPE, evaluator=evaluator()
    )


def trained(cls, stop=None, **options):
    learn(strategy := strategy_for(cls, **options), stream(), stop=stop)
    return strategy.model.eval()


def with_adapter(network, adapter, x):
    x = network.tokens(x)
    for i, block in enumerate(network.blocks):
        x = x + block.attn(block.norm1(x))
        hidden = (x @ adapter.down[i].T + adapter.down_bias[i]).relu()
        x = x + block.mlp(block.norm2(x)) + 0.1 * (hidden @ adapter.up[i].T + adapter.up_bias[i])
    return x.mean(1)


def means(features):
    return torch.stack([features[label == Y].mean(0) for label in range(6)])


def cosines(one, other):
    return F.cosine_similarity(one[:, None], other[None], dim=2)


def test_aper_takes_the_nearest_mean_of_both_networks():
    model = trained(crwn.APER)
    both = torch.cat([Transformer()(X), with_adapter(Transformer(), model.backbone.adapter, X)], 1)
    assert not torch.allclose(*both.chunk(2, 1), atol=1e-3)
    torch.testing.assert_close(model(X), cosines(both, means(both)))


def test_ease_completes_prototypes_and_weighs_its_subspaces():
    model, expected = trained(crwn.EASE), torch.zeros(60, 6)
    features = [with_adapter(Transformer(), adapter, X) for adapter in model.experiences]
    real = [*map(means, features)]
    for task in range(3):
        own = slice(2 * task, 2 * task + 2)
        for space in range(3):
            prototypes = real[space][own]
            if space > task:  # their images were gone when this adapter came
                prototypes = (
                    cosines(real[task][own], real[task][2 * space :]).softmax(1) @ real[space][2 * space :]
                )
            expected[:, own] += (1 if space == task else 0.1 / 2) * cosines(features[space], prototypes)
    torch.testing.assert_close(model(X), 16 * expected, atol=1e-4, rtol=1e-5)


def test_coda_prompt_puts_weighted_components_before_keys_and_values():
    model, network = trained(crwn.CODAPrompt, components=2, length=4, layers=1), Transformer()
    key, attention, prompt = (
        torch.cat([e[name][0] for e in model.experiences]) for name in ("key", "attention", "prompt")
    )
    weights = F.cosine_similarity(network(X)[:, None] * attention, key[None], dim=2)
    keys, values = (weights @ prompt).view(60, 4, 12).chunk(2, 1)
    x, (first, second) = network.tokens(X), network.blocks
    q, k, v = first.attn.qkv(first.norm1(x)).chunk(3, 2)
    x = x + first.attn.proj(
        F.scaled_dot_product_attention(q, torch.cat([keys, k], 1), torch.cat([values, v], 1))
    )
    expected = model.head(second(x + first.mlp(first.norm2(x))).mean(1))
    torch.testing.assert_close(model(X), expected)
    new = model.make_experience(torch.Generator())["key"][0]
    torch.testing.assert_close(new @ torch.cat([key, new]).T, F.pad(torch.eye(2), (6, 0)))


@pytest.mark.parametrize("library", ["transformers", "timm"])
def test_prompts_reach_the_attention_of_a_librarys_network(library, tmp_path):
    transformers_folder(tmp_path) if library == "transformers" else timm_folder(tmp_path, "test_vit")
    model = crwn.CODAPrompt((3, 8, 8), 6, backbone=tmp_path).eval()
    plain = model(X[:2])
    model._add_experience()
    model(X[:2]).square().sum().backward()
    assert all(part.grad.flatten(1).abs().sum(1).all() for part in model.experiences[0].values())
    assert model(X[:2]).shape == plain.shape


def test_slca_keeps_a_gaussian_for_each_class_and_aligns_its_head_on_them():
    model = trained(crwn.SLCA, alignment_epochs=30, alignment_lr=0.1)
    features = model.embed(X[Y == 5])
    torch.testing.assert_close(model.centres[5], features.mean(0))
    torch.testing.assert_close(model.covariances[5], features.T.cov())
    drawn, labels = map(torch.cat, zip(*_Draws(model), strict=True))
    assert labels.bincount().tolist() == [256] * 6
    for label, factor in ((0, 0.9 + 0.1 / 3), (5, 1)):
        torch.testing.assert_close(
            drawn[labels == label].mean(0), factor * model.centres[label], atol=0.01, rtol=0
        )
    logits = drawn @ model.trained[:, :-1].T + model.trained[:, -1]
    norms = logits.view(-1, 3, 2).norm(dim=2).mean(1, keepdim=True)
    before = model.alignment_loss(model.trained, drawn, labels)
    torch.testing.assert_close(before, F.cross_entropy(logits / norms / 0.1, labels))
    assert model.alignment_loss(model.aligned, drawn, labels) < before / 2


@pytest.mark.parametrize("cls", [crwn.EASE, crwn.CODAPrompt])
def test_earlier_experiences_and_the_network_stay_as_they_are(cls):
    first, last = trained(cls, stop=1), trained(cls)
    assert same_state(first.experiences[0], last.experiences[0]) and same_state(
        last.backbone.network, Transformer()
    )
    assert last.memory_bytes() == sum(t.nbytes for k, t in last.state_dict().items() if "backbone" not in k)


@pytest.mark.parametrize("cls", [crwn.APER, crwn.SLCA, crwn.EASE, crwn.CODAPrompt])
def test_a_resumed_run_equals_an_unbroken_one(cls, tmp_path):
    whole, first, second = (strategy_for(cls) for _ in range(3))
    expected = learn(whole, stream())
    learn(first, stream(), stop=2)
    first.save(tmp_path)
    assert learn(second, stream(), second.resume(tmp_path)) == expected and same_state(
        second.model, whole.model
    )


def test_a_refused_experience_is_taken_back():
    strategy = strategy_for(crwn.EASE)
    learn(strategy, stream(), stop=1)
    with pytest.raises(crwn.NotApplicable, match="'0' comes again"):
        strategy.train(stream().train_stream[0])
    assert same_state(strategy.model, trained(crwn.EASE, stop=1)) and strategy.model.experience == 0
