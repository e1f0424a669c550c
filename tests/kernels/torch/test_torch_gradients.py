"""The PyTorch modules: their values against NumPy's, and their gradients against differences."""

import numpy as np
import pytest
import torch
from naive import assert_close
from torch.func import functional_call

import rfkernels as rk
from rfkernels._kernels.torch import backward_loops, tiles
from rfkernels.layers import MLP, Attention, Norm

BIAS = np.array([[0.5, -1.0], [0.3, 0.8]])
ONE_LAYER = ["weight_variance", "offset"]


def network(*layers, learn=(), **options):
    """A network, with all that it can learn."""
    kernel = rk.NetworkKernel(list(layers), **{"scale": 0.8, "offset": 0.5} | options)
    names = [
        name
        for name, value in kernel.get_params().items()
        if name.endswith(("scale", "gain", "skip", "offset", "slopes", "rotary")) and np.any(value)
    ]
    return kernel, names


CASES = {
    "relu": (rk.AttentionKernel(), ONE_LAYER),
    "relu, last": (rk.AttentionKernel(query="last", offset=0), ["weight_variance"]),
    "relu, all": (rk.AttentionKernel(query="all"), ONE_LAYER),
    "relu, causal": (rk.AttentionKernel(query="all", causal=True), ONE_LAYER),
    "biased": (rk.BiasedAttentionKernel(BIAS), ["bias", *ONE_LAYER]),
    "biased from 0": (rk.BiasedAttentionKernel(np.zeros((3, 3)), query="mean"), ["bias"]),
    "biased, causal": (rk.BiasedAttentionKernel(-2, query="all", causal=True), ["bias"]),
    "exp": (rk.ExpAttentionKernel(BIAS, query="mean"), ["bias", *ONE_LAYER]),
    "exp, all": (rk.ExpAttentionKernel(0.3, query="all", weight_variance=0.1), ["bias"]),
    "gelu": (rk.SmoothAttentionKernel(tol=1e-13), ["bias", *ONE_LAYER]),
    "tanh": (rk.SmoothAttentionKernel("tanh", BIAS, query="all", tol=1e-13), ["bias"]),
    "mlp": (rk.MLPKernel(), []),
    "transformer": (
        rk.TransformerKernel(2),
        ["score_scale", "attention_gain", "mlp_gain", "offset"],
    ),
    "pre-norm": network(Attention(scale=0.3, causal=True), MLP("gelu"), Norm(), positions=5),
    "post-norm": network(Norm(), Attention(scale=0.7, norm=False), Norm(), MLP("tanh", norm=False)),
    "no norm": network(Attention(scale=0.3, norm=False), MLP("erf", norm=False), pooling="last"),
    "rotary": network(Attention(scale=0.5, rotary=[1, 0.3]), MLP("silu", gated=True)),
    "slopes": network(MLP(gated=True), Attention(scale=0.5, slopes=[0.1, 1], window=3)),
    "tied": network(Attention("softmax", slopes=[0.2], rotary=[1], norm=False), pooling="first"),
    "turned relu": network(Attention("relu", slopes=[0.5, 1], rotary=[0.7], norm=False), MLP()),
    "pointwise": network(
        Attention("exp", scale=0.4, norm=False, window=2),
        Attention("identity", causal=True),
        Attention("exp", scale=0.5),
    ),
}
CASES |= {
    f"{name}, NTK": (kernel.ntk(), [f"kernel__{each}" for each in learn])
    for name, (kernel, learn) in CASES.items()
}
CASES |= {
    "set": (rk.SetKernel(0.7), ["gamma"]),
    "formula": (
        (2.0 * rk.AttentionKernel() + rk.SetKernel()).normalized()
        * rk.BiasedAttentionKernel().ntk().readout(0.3),
        ["k1__kernel__k1__factor", "k2__gamma", "k2__kernel__kernel__bias"],
    ),
}
QUICK = {
    "relu",
    "relu, all",
    "biased",
    "exp",
    "gelu",
    "mlp",
    "pre-norm",
    "transformer, NTK",
    "formula",
}


def cases(names):
    marked = [
        pytest.param(*CASES[n], id=n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in names
    ]
    return pytest.mark.parametrize(("kernel", "learn"), marked)


every_case = cases(CASES)


@pytest.fixture(params=["compiled", "device"])
def path(request, monkeypatch):
    """The route of other devices runs on the CPU too, and must then convert no tensor."""
    if request.param == "device":
        monkeypatch.setattr(tiles, "COMPILED_DEVICES", ())
        monkeypatch.setattr(torch.Tensor, "numpy", None)


def batch(kernel, seed, n=3):
    """Padded on either side and in the middle, with NaN."""
    X = np.random.default_rng(seed).normal(size=(n, 4, 2)) * 0.6
    mask = np.resize([[1, 1, 1, 1], [0, 1, 0, 1], [1, 1, 1, 0]], (n, 4)).astype(bool)
    mask |= kernel.traits.flat
    return np.where(mask[..., None], X, np.nan), mask


def as_array(tensor):
    return np.array(tensor.tolist())


@every_case
def test_values_equal_the_plain_kernel(kernel, learn, path):
    (X, mask), (Y, mask_y) = batch(kernel, 0), batch(kernel, 1, n=2)
    X[0, 2], X[2, 0], Y[0] = X[0, 1], -X[0, 0], X[0]
    x, y = rk.Sequences.from_padded(X, mask), rk.Sequences.from_padded(Y, mask_y)
    module, masks = rk.torch.Kernel(kernel, learn), {"mask": torch.tensor(mask)}
    X, Y = torch.tensor(X), torch.tensor(Y)
    gram = as_array(module(X, **masks))
    assert np.array_equal(gram, gram.T)
    assert_close(gram, kernel(x), 1e-12)
    assert_close(as_array(module(X, Y, mask_y=mask_y, **masks)), kernel(x, y), 1e-12)
    assert_close(as_array(module.diag(X, **masks)), kernel.diag(x), 1e-12)
    single = module(X := X.float().requires_grad_(), **masks)
    assert torch.autograd.grad(single.sum(), X)[0].abs().max() < 1e3  # Even at an NTK's cusps.
    assert single.dtype == torch.float32
    assert_close(as_array(single), gram, 2e-5)


def check_gradients(kernel, learn, X, mask, Y=None, mask_y=None, **options):
    module = rk.torch.Kernel(kernel, learn)
    parameters = dict(module.named_parameters())
    tokens = [torch.tensor(each, requires_grad=True) for each in (X, Y) if each is not None]

    def entries(*inputs):
        values = dict(zip(parameters, inputs[len(tokens) :], strict=True))
        gram = functional_call(
            module, values, inputs[: len(tokens)], {"mask": mask, "mask_y": mask_y}
        )
        return gram

    inputs = (*tokens, *parameters.values())
    assert torch.autograd.gradcheck(entries, inputs, atol=1e-7, rtol=1e-6, **options)
    entries(*inputs).sum().backward()
    assert (tokens[0].grad[~mask] == 0).all()


@every_case
def test_gradcheck(kernel, learn):
    torch.manual_seed(0)
    check_gradients(kernel, learn, *batch(kernel, 0), fast_mode=True)


@every_case
@pytest.mark.slow
def test_gradcheck_of_every_entry(kernel, learn):
    check_gradients(kernel, learn, *batch(kernel, 0, n=2), *batch(kernel, 1, n=1))


@cases(name for name in CASES if "NTK" not in name and name != "formula")
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_equal_opposite_and_orthogonal_tokens(kernel, learn, offset):
    kernel = rk.torch.Kernel(kernel).to_kernel()
    kernel.set_params(**{"offset": offset} if "offset" in kernel.get_params() else {})
    X = np.array([[[0.6, 0], [0.6, 0], [0, 0.5]], [[-0.6, 0], [0, 0.5], [0.3, 0.4]]])
    torch.manual_seed(0)
    check_gradients(kernel, learn, X[[0, 1, 0]], np.ones((3, 3), bool), fast_mode=True)


@cases(["relu", "biased", "biased, causal", "exp", "exp, all", "formula"])
def test_compiled_and_tiled_gradients_agree_in_any_tiles(kernel, learn, monkeypatch):
    (X, mask), (Y, mask_y) = batch(kernel, 0, n=37), batch(kernel, 1, n=18)
    X[:9] = X[:9] * 0.05 + 1  # A cluster, for the expansion about a correlation of 1.
    module = rk.torch.Kernel(kernel, learn)
    x, y = (torch.tensor(each, requires_grad=True) for each in (X, Y))

    def gradients():
        results = (
            module(x, mask=mask),
            module(x, y, mask=mask, mask_y=mask_y),
            module.diag(x, mask=mask),
        )
        total = sum(
            (each * torch.arange(each.numel()).sin().view_as(each)).sum() for each in results
        )
        return [total, *torch.autograd.grad(total, [x, y, *module.parameters()])]

    expected = gradients()
    monkeypatch.setattr(backward_loops, "_TILE_SIDE", 16)
    monkeypatch.setattr(backward_loops, "_BETWEEN_CHECKPOINTS", 1000)
    results = [gradients()]
    monkeypatch.setattr(tiles, "COMPILED_DEVICES", ())
    monkeypatch.setitem(tiles._NUMBERS_HELD, "cpu", 100_000)
    for result in [*results, gradients()]:
        for found, wanted in zip(result, expected, strict=True):
            assert_close(as_array(found), as_array(wanted), 1e-10)
