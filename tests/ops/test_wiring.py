"""A layer keeps its connectome through averaging, casts, the meta device and old files."""

import copy
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import swa_utils

from prcn.ops import PRCConv2d, PRCConv3d
from prcn.ops.storage import connectome_bits
from tests import forking

STORED = Path(__file__).parent.parent / "release" / "stored"


def large_layer(seed=0):
    """It has indices that half precision cannot hold."""
    return PRCConv2d(64, 2, 1, G=80, CMP=2, seed=seed)


@pytest.mark.parametrize("use_buffers", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9999)},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.9)},
        {"avg_fn": lambda mean, new, count: (mean * count + new) / (count + 1)},
    ],
)
def test_averaged_model(options, use_buffers):
    layer, x = large_layer(), torch.randn(1, 64, 2, 2)
    average = swa_utils.AveragedModel(layer, use_buffers=use_buffers, **options)
    for _ in range(45):
        average.update_parameters(layer)
    assert torch.equal(average.module.connectome, layer.connectome)
    torch.testing.assert_close(average(x), layer(x))


@pytest.mark.parametrize("decay", [0.5, 0.9, 0.9997])
@pytest.mark.parametrize(
    "update",
    [
        lambda mean, new, decay: mean.copy_(decay * mean + (1 - decay) * new),
        lambda mean, new, decay: mean.lerp_(new, 1 - decay),
        lambda mean, new, decay: mean.mul_(decay).add_(new, alpha=1 - decay),
    ],
)
def test_loops_over_the_state_dict(update, decay):
    layer = large_layer()
    average = copy.deepcopy(layer)
    for _ in range(30):
        for name, mean in average.state_dict().items():
            update(mean, layer.state_dict()[name], decay)
    assert torch.equal(average.connectome, layer.connectome)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("callback", ["WeightAveraging", "EMAWeightAveraging"])
def test_lightnings_callbacks(callback):
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = large_layer()

        def training_step(self, x):
            return self.layer(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    model, averaging = Model(), getattr(lightning.callbacks, callback)()
    trainer = lightning.Trainer(max_epochs=1, barebones=True, callbacks=[averaging])
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(20, 64, 1, 1)))
    assert averaging._average_model.n_averaged > 10
    assert torch.equal(model.layer.connectome, large_layer().connectome)


def mean_of(states, dtype=torch.float32):
    return {name: sum(s[name].to(dtype) for s in states) / len(states) for name in states[0]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64])
def test_averaged_checkpoints(dtype):
    layer, other = large_layer(), large_layer(seed=1)
    other.load_state_dict(mean_of([layer.state_dict()] * 41, dtype))
    assert torch.equal(other.connectome, layer.connectome)


@pytest.mark.parametrize("copies_of_the_first", [1, 2, 200])
def test_an_average_of_two_wirings_is_refused(copies_of_the_first):
    first, second = large_layer(), large_layer()
    second.connectome[[0, 1]] = first.connectome[[1, 0]]
    states = [first.state_dict()] * copies_of_the_first + [second.state_dict()]
    with pytest.raises(ValueError, match="wired differently"):
        large_layer().load_state_dict(mean_of(states))


def test_a_running_average_of_two_wirings_refuses_to_run(target):
    first, second = (PRCConv2d(2, 2, 3, G=8, CMP=2, backend=target.backend) for _ in range(2))
    first.connectome_bits.lerp_(second.connectome_bits, 0.001)
    with pytest.raises(ValueError, match="wired differently"):
        first.to(target.device)(torch.randn(1, 2, 4, 4, device=target.device))


@pytest.mark.parametrize(
    "change",
    [
        nn.Module.half,
        nn.Module.bfloat16,
        nn.Module.double,
        nn.Module.share_memory,
        lambda layer: layer.type(torch.float32),
        lambda layer: layer.to_empty(device="cpu"),
        lambda layer: layer.to("meta").half().to_empty(device="cpu"),
    ],
)
def test_casts_and_moves_leave_it_alone(change):
    layer = large_layer()
    indices, bits = layer.connectome, layer.connectome_bits.clone()
    change(layer)
    torch.testing.assert_close((layer.connectome, layer.connectome_bits), (indices, bits))


def load_with(layer, **changes):
    layer.load_state_dict(layer.state_dict() | changes)


def reloaded(layer):
    new = PRCConv2d(3, 4, 3, G=8, CMP=2)
    new.load_state_dict(layer.state_dict())
    return new


@pytest.mark.parametrize(
    "rewire",
    [
        lambda layer, other: setattr(layer, "connectome", other.connectome),
        lambda layer, other: layer.connectome.copy_(other.connectome),
        lambda layer, other: layer.connectome.data.copy_(other.connectome),
        lambda layer, other: setattr(layer.connectome, "data", other.connectome),
        lambda layer, other: layer.connectome.__setitem__(slice(None), other.connectome),
        lambda layer, other: layer.connectome.view(4, 6).T.copy_(other.connectome.view(4, 6).T),
        lambda layer, other: layer.connectome.detach()[:].copy_(other.connectome),
        lambda layer, other: [
            part.copy_(new)
            for part, new in zip(layer.connectome.chunk(2), other.connectome.chunk(2), strict=True)
        ],
        lambda layer, other: np.copyto(layer.connectome.numpy(), other.connectome.numpy()),
        lambda layer, other: np.copyto(np.asarray(layer.connectome[:]), other.connectome.numpy()),
        lambda layer, other: layer.state_dict()["connectome"].copy_(other.connectome),
        lambda layer, other: load_with(layer, connectome=other.connectome),
        lambda layer, other: load_with(layer, connectome=other.state_dict()["connectome"]),
        lambda layer, other: load_with(layer, connectome_bits=other.connectome_bits),
        lambda layer, other: layer.connectome_bits.data.copy_(other.connectome_bits),
        lambda layer, other: layer.load_state_dict({"connectome": other.connectome}, strict=False),
    ],
)
@pytest.mark.parametrize("then", [lambda layer: layer, copy.deepcopy, nn.Module.float, reloaded])
def test_rewiring(rewire, then):
    layer, x = PRCConv2d(3, 4, 3, G=8, CMP=2), torch.randn(2, 3, 5, 5)
    other = copy.deepcopy(layer)
    other.connectome = torch.randperm(24)
    assert not torch.equal(layer(x), other(x))
    rewire(layer, other)
    assert torch.equal(then(layer)(x), other(x))


def test_an_array_that_is_kept_goes_on_rewiring():
    layer = large_layer()
    array = layer.connectome.numpy()
    for seed in 1, 2:
        array[:] = large_layer(seed).connectome
        assert torch.equal(layer.connectome, large_layer(seed).connectome)


def test_a_state_dict_that_is_kept_follows_the_layer():
    layer = large_layer()
    kept = layer.state_dict()
    layer.load_state_dict(large_layer(seed=1).state_dict())
    layer.load_state_dict(kept)
    assert torch.equal(layer.connectome, large_layer(seed=1).connectome)


def test_two_wirings_in_one_state_dict_get_a_warning():
    layer, first, second = (large_layer(seed) for seed in range(3))
    with pytest.warns(UserWarning, match="give it as integers"):
        layer.load_state_dict(first.state_dict() | {"connectome": second.connectome.double()})
    assert torch.equal(layer.connectome, first.connectome)


def test_a_layer_keeps_its_wiring_if_the_bits_are_left_out():
    layer, state = large_layer(), large_layer(seed=1).state_dict()
    del state["connectome_bits"]
    with pytest.warns(UserWarning, match="without its connectome"):
        layer.load_state_dict(state, strict=False)
    assert torch.equal(layer.connectome, large_layer().connectome)


def check_that_ddp_broadcasts_it(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    layer, x = PRCConv2d(3, 4, 3, G=8, CMP=2), torch.ones(1, 3, 4, 4).cumsum(3)
    layer(x)  # would fill any cache of this rank's own wiring
    out = nn.parallel.DistributedDataParallel(layer)(x)
    torch.manual_seed(0)
    assert torch.equal(out, PRCConv2d(3, 4, 3, G=8, CMP=2)(x))
    torch.distributed.destroy_process_group()


def test_plain_ddp_broadcasts_it(tmp_path):
    method = forking.CONTEXT.get_start_method()
    store = (tmp_path / "store",)
    torch.multiprocessing.start_processes(
        check_that_ddp_broadcasts_it, store, 2, start_method=method
    )


def test_the_indices_save_and_copy_as_a_plain_tensor():
    layer, file = large_layer(), io.BytesIO()
    torch.save(layer.connectome, file)
    file.seek(0)
    for indices in torch.load(file), copy.deepcopy(layer.connectome), layer.connectome + 0:
        assert type(indices) is torch.Tensor and torch.equal(indices, layer.connectome)


def test_training_after_inference_mode():
    layer, x = PRCConv2d(3, 4, 3, G=8, CMP=2), torch.randn(2, 3, 5, 5)
    with torch.inference_mode():
        layer(x)
    layer(x).sum().backward()
    assert layer.weight.grad.any()


def test_the_operator_that_compiled_gpu_graphs_read_it_with():
    layer = large_layer()
    torch.library.opcheck(connectome_bits._read_on_gpu_operator, (layer.connectome_bits,))
    assert torch.equal(
        connectome_bits._read_on_gpu_operator(layer.connectome_bits), layer.connectome
    )


@pytest.mark.parametrize("layer_type", [PRCConv2d, PRCConv3d])
@pytest.mark.parametrize("way", ["context", "argument", "skip_init"])
def test_from_the_meta_device(layer_type, way):
    options = {"G": 8, "CMP": 2, "seed": 1, "mix": "conv", "pooling_net": True}
    torch.manual_seed(0)
    expected = layer_type(3, 12, 3, **options).state_dict()
    torch.manual_seed(0)
    if way == "context":
        with torch.device("meta"):
            layer = layer_type(3, 12, 3, **options)
        layer = copy.deepcopy(layer).to_empty(device="cpu")
    elif way == "argument":
        layer = layer_type(3, 12, 3, **options, device="meta").to_empty(device="cpu")
    else:
        layer = nn.utils.skip_init(layer_type, 3, 12, 3, **options)
    layer.reset_parameters()
    torch.testing.assert_close(layer.state_dict(), expected, rtol=0, atol=0)


def test_assigning_a_state_to_a_meta_layer():
    source, x = PRCConv2d(3, 4, 3, G=8, CMP=2, mix="conv"), torch.randn(2, 3, 5, 5)
    layer = PRCConv2d(3, 4, 3, G=8, CMP=2, mix="conv", device="meta")
    layer.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(layer.float()(x), source(x))


def test_indices_in_a_state_dict_may_be_averaged_and_matched_by_key():
    model, state = (
        torch.load(STORED / "pickled.pt", weights_only=False)["own"],
        torch.load(STORED / "own_state.pt"),
    )
    updated = connectome_bits.with_connectome_bits(state, model)
    torch.testing.assert_close(updated, dict(model.state_dict()), rtol=0, atol=0)

    model[0].connectome = torch.arange(24)
    model.load_state_dict(mean_of([state] * 7))
    assert torch.equal(model[0].connectome, state["0.connectome"])
    with pytest.raises(ValueError, match="permutation"):
        model.load_state_dict(mean_of([state, state | {"0.connectome": torch.arange(24)}]))


def test_filters_that_come_without_their_wiring_get_a_warning():
    layer = large_layer()
    with pytest.warns(UserWarning, match="without its connectome"):
        layer.load_state_dict({"weight": layer.weight.detach()}, strict=False)
