"""Gains inside a network: where they go, what they compute, and folding them away."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from networks import convolutional, timm_folder, transformers_folder, with_tasks
from support import same_state
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import crwn_avalanche as crwn
from crwn_avalanche import CRWNError, ModulatedNet, NetworkBaseline
from crwn_avalanche.models.adapters.changes import changed
from crwn_avalanche.testing import check_model

SHAPE = (3, 8, 8)
X = torch.randn(5, *SHAPE, generator=torch.Generator().manual_seed(0))
METHODS = ("head", "copy", "shared", "supsup", "batch-ensemble")


def modulated(network=None, **options):
    return with_tasks(ModulatedNet(SHAPE, 4, network=network or convolutional(), **options))


def headed(features, task):
    return F.linear(features.flatten(1), task.head[:, :-1], task.head[:, -1])


def assert_merges(model, x=X):
    for label in (0, 1):
        assert model(x, label).abs().max() > 0.01
        torch.testing.assert_close(model.merge(label)(x), model(x, label), atol=1e-4, rtol=0)
    assert not torch.allclose(model(x, 0), model(x, 1), atol=0.01)


@pytest.mark.parametrize(
    ("layers", "places"),
    [(None, [1, 5]), (nn.Conv2d, [0, 4]), ("ReLU", [2, 6]), (["5", nn.Conv2d], [0, 4, 5]), ("[4-7]", [4, 5])],
)
def test_logits_and_gradients_are_those_of_the_plain_formula(layers, places):
    model, network = modulated(layers=layers), convolutional().eval()
    assert list(model.gains) == [*map(str, places)]
    task, x = model.task(1), X
    gains = dict(zip(places, (1 + task.v).split([*model.gains.values()]), strict=True))
    for place, layer in enumerate(network):
        x = layer(x) * gains[place][:, None, None] if place in gains else layer(x)
    ours, plain = model.train()(X, 1), headed(x, task)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), task.v)[0] for y in (ours, plain)))


@pytest.mark.parametrize(("layers", "places"), [(None, [1, 5]), (nn.Conv2d, [0, 4])])
@pytest.mark.parametrize(("kernels", "reached"), [(1, [0]), (2, [0, 4]), (12, [0, 4])])
def test_gains_in_kernels_and_a_scaled_head_follow_the_plain_formula(layers, places, kernels, reached):
    model, network = modulated(layers=layers, kernels=kernels, head_scale=0.5), convolutional().eval()
    task, x = model.task(1), X
    parts = task.v.split([*model.gains.values(), *(network[place].weight[0].numel() for place in reached)])
    for place, layer in enumerate(network):
        if place in reached:
            weight = layer.weight * (1 + parts[2 + reached.index(place)].view(-1, 3, 3))
            weight = weight + (layer.weight - weight).sum((2, 3), keepdim=True) / 9
            x = F.conv2d(x, weight, layer.bias, layer.stride, layer.padding)
        else:
            x = layer(x)
        if place in places:
            x = x * (1 + parts[places.index(place)])[:, None, None]
    ours, plain = model.train()(X, 1), 0.5 * headed(x, task)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), task.v)[0] for y in (ours, plain)))
    assert_merges(model)


def test_gains_in_kernels_skip_those_of_one_position_and_leave_even_patches_alone():
    network = nn.Sequential(nn.Conv1d(3, 4, 1), nn.Conv1d(4, 6, 3, groups=2))
    model = with_tasks(ModulatedNet((3, 7), 4, network=network, layers="0", kernels=1))
    assert len(model.task_vector(1)) == 4 + 2 * 3
    merged, even, uneven = model.merge(1).network[1], torch.ones(1, 4, 7), torch.arange(28.0).view(1, 4, 7)
    torch.testing.assert_close(merged(even), network[1](even))
    assert not torch.allclose(merged(uneven), network[1](uneven), atol=1e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("options", "by_patches"),
    [
        ({"padding": 1}, True),
        ({"kernel_size": (2, 3), "stride": (2, 1), "padding": (0, 2), "bias": False}, True),
        ({"out_channels": 20, "padding": 1}, False),
        ({"groups": 3}, False),
        ({"dilation": 2, "padding": 1}, False),
        ({"padding": 1, "padding_mode": "reflect"}, False),
        ({"padding": "same"}, False),
    ],
)
def test_training_on_few_patches_follows_the_plain_formula_with_less_work(options, by_patches, layout):
    torch.manual_seed(0)
    conv = nn.Conv2d(**{"in_channels": 3, "out_channels": 90, "kernel_size": 3, **options})
    network = nn.Sequential(nn.Conv2d(3, 3, 1), conv, nn.ReLU(inplace=True)).to(memory_format=layout)
    model = with_tasks(ModulatedNet((3, 5, 4), 4, network=network, kernels=1))
    results, work = [], []
    for training in (True, False):
        with FlopCounterMode(display=False) as counter:
            logits = model.train(training)(X[:3, :, :5, :4], 1)
            results.append([logits, *torch.autograd.grad(logits.square().mean(), model.task_parameters(1))])
        work.append(counter.get_total_flops())
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert (work[0] < 0.8 * work[1]) == by_patches


def test_gains_of_a_learned_task_can_be_stored_in_half_the_bytes(tmp_path):
    check_model(ModulatedNet, SHAPE, network=convolutional(), kernels=2, gain_storage="float16")
    model, exact = modulated(kernels=2, gain_storage="float16"), modulated(kernels=2)
    for one in (model, exact):
        one.finish_task(1)
    gains = exact.task(1).v
    assert exact.stored_bytes(1) - model.stored_bytes(1) == 2 * len(gains)
    gains.data = gains.half().float()
    assert torch.equal(model(X, 1), exact(X, 1))
    torch.testing.assert_close(model.task_vector(1), exact.task_vector(1), rtol=0, atol=0)
    assert_merges(model)

    crwn.save(model, tmp_path / "stored")
    crwn.save_task(model, 1, tmp_path / "task")
    loaded = crwn.load(tmp_path / "stored", network=convolutional())
    assert [loaded.task(label).v.dtype for label in (0, 1)] == [torch.float32, torch.float16]
    for storage in ("float32", "float16"):
        other = ModulatedNet(SHAPE, 4, network=convolutional(), kernels=2, gain_storage=storage).eval()
        assert torch.equal(other(X, crwn.load_task(other, tmp_path / "task")), model(X, 1))
        assert other.task(1).v.dtype == getattr(torch, storage)
    model.add_task(1)
    torch.testing.assert_close(model.task(1).v, gains, rtol=0, atol=0)


def test_gains_in_kernels_and_the_heads_scale_are_stored(tmp_path):
    check_model(ModulatedNet, SHAPE, network=convolutional(), kernels=2, head_scale=0.5)
    model = modulated(kernels=1, head_scale=0.5)
    crwn.save(model, tmp_path / "stored")
    assert torch.equal(crwn.load(tmp_path / "stored", network=convolutional())(X, 1), model(X, 1))
    crwn.save_task(model, 1, tmp_path / "task.safetensors")
    for options in ({"kernels": 1}, {"head_scale": 0.5}):
        other = ModulatedNet(SHAPE, 4, network=convolutional(), **options)
        with pytest.raises(CRWNError, match=r"kernels of 1 convolution.* head scaled by 0.5"):
            crwn.load_task(other, tmp_path / "task.safetensors")


def test_by_default_each_channel_has_one_gain():
    network = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Conv2d(4, 5, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(80, 6), nn.LayerNorm(6), nn.Linear(6, 7)),
    )
    model = modulated(network)
    assert model.gains == {"1": 4, "2": 5, "6": 6, "7": 7}
    assert_merges(model)


def test_torchs_own_transformer_layer_gets_gains_also_on_its_fast_path():
    block = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    model = modulated(nn.Sequential(nn.Flatten(1, 2), block))
    assert model.gains == {"1.norm1": 8, "1.linear1": 12, "1.linear2": 8, "1.norm2": 8}
    with torch.no_grad():
        assert_merges(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "size", "gains"),
    [
        ("test_resnet", 32, None),
        ("test_convnext", 32, None),
        ("test_vit", 32, 6 * (3 * 64 + 3 * 64)),
        ("dinov2", 8, 4 * (8 + 8 + 32)),
        ("vit", 8, 4 * (8 + 8)),
        ("resnet", 16, None),
    ],
)
def test_a_named_network_merges_and_is_stored_with_its_architecture(kind, size, gains, tmp_path):
    (timm_folder if kind.startswith("test_") else transformers_folder)(tmp_path / "net", kind)
    model = modulated(tmp_path / "net", network_size=size)
    model.metadata["preprocessing"] = {"shape": SHAPE, "mean": [0.5], "std": [0.2]}
    norms = [m.num_features for m in model.backbone.modules() if isinstance(m, nn.BatchNorm2d)]
    assert "resnet" not in kind or sum(model.gains.values()) == sum(norms)
    assert gains in (None, sum(model.gains.values()))
    assert_merges(model)
    assert model.summarise(X).shape[1] <= 512 and model(X[:0], 1).shape == (0, 4)
    crwn.save(model, tmp_path / "stored")
    (tmp_path / "net").rename(tmp_path / "gone")
    assert torch.equal(crwn.load(tmp_path / "stored")(X, 1), model(X, 1))


@pytest.mark.slow
def test_a_module_of_transformers_needs_no_wrapper(tmp_path):
    network, _ = transformers_folder(tmp_path)
    model = modulated(network)
    assert model.in_features == 8
    assert_merges(model)


def test_the_users_module_is_left_alone_and_so_is_the_models_copy():
    network = convolutional()
    before = copy.deepcopy(network.state_dict())
    model = modulated(network, layers=["Conv2d", "BatchNorm2d"]).train()
    model(X, 0).sum().backward()
    merged = model.merge(0)
    assert network.training and all(p.requires_grad and p.grad is None for p in network.parameters())
    assert same_state(network, before) and same_state(model.backbone.network, before)
    assert all(parameter.grad is None for parameter in model.backbone.parameters())
    assert type(merged.network) is nn.Sequential and merged.network.state_dict().keys() == before.keys()
    for module in (*network.modules(), *model.modules(), *merged.modules()):
        assert not module._forward_hooks and "weight" not in vars(module)
    logits = model(X, 0)
    for tensor in merged.state_dict().values():
        tensor.zero_()
    assert torch.equal(model(X, 0), logits)


def test_a_step_computes_no_gradient_of_a_weight_and_none_below_the_first_gain():
    def operations(run):
        with FlopCounterMode(display=False) as counter:
            run().sum().backward()
        return counter.get_flop_counts()["Global"].get(torch.ops.aten.convolution_backward, 0)

    second_convolution = 2 * 5 * 6 * 4 * 9 * 4 * 4
    for layers, expected in [(None, second_convolution), ("Conv2d", second_convolution), ("5", 0)]:
        model = modulated(layers=layers)
        assert operations(lambda model=model: model(X, 0)) == expected
    assert operations(lambda: convolutional()(X)) > 2 * second_convolution


def test_threads_may_ask_for_different_tasks_at_once():
    model, labels = modulated(layers=["Conv2d", "BatchNorm2d"]), [0, 1] * 20
    expected = [model(X, label) for label in (0, 1)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda label: model(X, label), labels))
    assert all(torch.equal(answer, expected[label]) for answer, label in zip(answers, labels, strict=True))


def test_a_tasks_weights_are_its_own_while_another_task_has_the_network():
    """A thread works out its task's weights before it waits for the network."""
    model = modulated(kernels=2)
    alone, _ = model.changes(model.task(1))
    with changed(model.backbone.network, *model.changes(model.task(0))):
        meanwhile, _ = model.changes(model.task(1))
    torch.testing.assert_close(meanwhile, alone, rtol=0, atol=0)


class Standardised(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, F.normalize(self.weight.flatten(1)).view_as(self.weight))


@pytest.mark.parametrize(
    "layer", [nn.Tanh(), nn.BatchNorm2d(3, affine=False), Standardised(3, 3, 1), nn.ConvTranspose2d(3, 3, 1)]
)
def test_merging_refuses_a_layer_that_it_cannot_fold(layer):
    model = modulated(nn.Sequential(nn.Conv2d(3, 3, 1), layer), layers=["0", "1"])
    with pytest.raises(CRWNError, match=rf"cannot fold gains into the layer '1' \({type(layer).__name__}\)"):
        model.merge(0)


def test_layers_that_share_their_weights_merge_with_gains_of_their_own():
    network = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh(), nn.Conv2d(3, 3, 1))
    network[2].weight = network[0].weight
    assert_merges(modulated(network))


def reusing():
    activation = nn.ReLU()
    return nn.Sequential(nn.Conv2d(3, 4, 1), activation, nn.Conv2d(4, 5, 1), activation)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": nn.Sequential(nn.MaxPool2d(2))}, r"no convolution.* 1 MaxPool2d \(such as '0'\)"),
        ({"layers": ["Conv2d", "layer4.*"]}, r"'layer4\.\*' is neither.* 2 BatchNorm2d \(such as '5'\)"),
        ({"layers": nn.Linear}, "'Linear' is neither.* 2 Conv2d"),
        ({"kernels": -1}, "kernels must be"),
        ({"gain_storage": "int8"}, "gain_storage.*float16"),
        ({"head_scale": 0}, "head_scale must be"),
        ({"layers": []}, "at least one"),
        ({"layers": [3]}, "a type, a pattern"),
        ({"network": reusing(), "layers": "ReLU"}, r"several places, with \[4, 5\] channels"),
        ({"network": nn.Linear(5, 2)}, "cannot take inputs of shape"),
        ({"network": 3}, "a name or a folder"),
        ({"network_size": 32}, "network_size needs a named network"),
        ({"network": "timm/resnet18", "network_size": 0}, "network_size must be"),
    ],
)
def test_an_error_says_what_was_found(options, message):
    with pytest.raises(CRWNError, match=message):
        modulated(**options)


@pytest.mark.parametrize("method", METHODS)
def test_each_baseline_keeps_the_contract_and_merges(method):
    check_model(NetworkBaseline, SHAPE, network=convolutional(), method=method)
    model = with_tasks(NetworkBaseline(SHAPE, 4, network=convolutional(), method=method))
    model.finish_task(0)
    assert_merges(model)


@pytest.mark.parametrize("method", METHODS)
def test_each_baseline_computes_its_formula(method):
    model = with_tasks(NetworkBaseline(SHAPE, 4, network=convolutional(), method=method))
    network, task = convolutional().eval().requires_grad_(False), model.task(1)
    for parameter in model.weights.parameters():
        parameter.data *= 1.5
    for name, weight in network.named_parameters():
        key = name.replace(".", "/")
        if method in ("copy", "shared", "batch-ensemble"):
            weight.copy_((task if method == "copy" else model.weights)[f"w/{key}"].detach())
        if method == "supsup" and weight.ndim == 4:
            weight *= task[f"scores/{key}"] >= 0
    x = X
    for place, layer in enumerate(network):
        if method == "batch-ensemble" and isinstance(layer, nn.Conv2d):
            r, s = (task[f"{side}/{place}/weight"][:, None, None] for side in "rs")
            x = s * F.conv2d(r * x, layer.weight) + layer.bias[:, None, None]
        else:
            x = layer(x)
    torch.testing.assert_close(model(X, 1), headed(x, task))
    model.finish_task(1)
    torch.testing.assert_close(model(X, 1), headed(x, task))
    assert method != "supsup" or model.task(1)["bits/4/weight"].nbytes == 6 * 4 * 9 // 8


def test_the_routers_statistics_are_those_of_a_resnets_first_two_stages():
    from torchvision.models.resnet import BasicBlock

    widths = [(2, 2), (2, 2), (2, 3), (3, 3), (3, 4), (4, 4), (4, 5), (5, 5)]
    blocks = [BasicBlock(a, b, downsample=None if a == b else nn.Conv2d(a, b, 1)) for a, b in widths]
    network, calls = nn.Sequential(nn.Conv2d(3, 2, 3), *blocks).eval(), []
    model, x = modulated(network), X.repeat(8, 1, 1, 1)
    model.backbone.network[-1].register_forward_hook(lambda *_: calls.append(1))
    stages = network[:3](x), network[:5](x)
    expected = [part for s in stages for part in (s.mean((2, 3)), s.std((2, 3), correction=0))]
    torch.testing.assert_close(model.summarise(x), torch.cat(expected, 1))
    assert not calls
