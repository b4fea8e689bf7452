import pytest
import torch
from avalanche.core import SupervisedPlugin
from support import evaluator, learn

from crwn_avalanche import CRWN, MTL, PSP, AugmentMNIST, BatchEnsemble, RotationMNIST, SupSup, load

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_transforms_run_on_the_device(tiny_root):
    rows = torch.arange(64)
    for benchmark in (RotationMNIST(dataset_root=tiny_root), AugmentMNIST(dataset_root=tiny_root)):
        for task in benchmark.data.train:
            torch.testing.assert_close(task.inputs(rows.cuda()), task.inputs(rows).cuda(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("cls", [CRWN, SupSup, PSP, BatchEnsemble, MTL])
def test_the_gpu_learns_what_the_cpu_does(cls, precision, tmp_path):
    benchmark = RotationMNIST(2, sample=True)
    cpu = cls(train_steps=200, evaluator=evaluator())
    gpu = cls(train_steps=200, evaluator=evaluator(), accelerator="cuda", precision=precision)
    assert learn(gpu, benchmark)["mean_accuracy"] == pytest.approx(
        learn(cpu, benchmark)["mean_accuracy"], abs=0.03
    )
    gpu.save(tmp_path)
    assert load(tmp_path, "cuda").device.type == "cuda"


def test_a_step_does_not_wait_for_the_host():
    class Strict(SupervisedPlugin):
        def after_training_iteration(self, strategy, **kwargs):
            torch.cuda.set_sync_debug_mode("error" if strategy.clock.train_iterations < 8 else "default")

    strategy = CRWN(train_steps=10, evaluator=evaluator(), accelerator="cuda", plugins=[Strict()])
    try:
        strategy.train(RotationMNIST(1, sample=True).train_stream[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert strategy.clock.train_iterations == 10
