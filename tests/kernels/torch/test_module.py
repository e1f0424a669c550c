"""The PyTorch modules as their users meet them: parameters, Tokens, GPyTorch and refusals."""

import pickle
import subprocess
import sys

import gpytorch
import numpy as np
import pytest
import torch
from naive import assert_close

import rfkernels as rk
from rfkernels._kernels.torch import tiles
from rfkernels.exceptions import InputError, NumericalError, ParameterError, UnsupportedError

X = rk.datasets.sphere_sequences(6, n_keys=3, d=3)
IDS = [[2, 0, 2], [1, 3], [3, 0, 1, 1]]


def test_a_learned_kernel_goes_back_to_the_solvers(tmp_path):
    given = 2.0 * rk.BiasedAttentionKernel(np.eye(3))
    module = rk.torch.Kernel(given, ["factor", "kernel__bias"])
    module(torch.tensor(X)).sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.01).step()
    kernel = module.to_kernel()
    assert kernel.factor < 2 == given.factor
    assert np.array_equal(given.kernel.bias, np.eye(3))
    assert_close(kernel(X), module(X).detach().numpy())
    rk.save(model := rk.KernelRidge(kernel).fit(X, X[:, 0, 0]), tmp_path / "model.npz")
    assert_close(rk.load(tmp_path / "model.npz").predict(X), model.predict(X))

    twin = rk.torch.Kernel(given, ["factor", "kernel__bias"])
    twin.load_state_dict(module.state_dict())
    assert torch.equal(twin(X), pickle.loads(pickle.dumps(module))(X))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_positive_parameter_stays_positive_under_any_step(sign):
    module = rk.torch.Kernel(rk.AttentionKernel(), "weight_variance")
    (sign * module(torch.tensor(X)).sum()).backward()
    torch.optim.SGD(module.parameters(), lr=1e9).step()
    assert 0 < module.to_kernel().weight_variance < np.inf


def test_tokens_follow_their_tables():
    kernel, torch_rng = rk.BiasedAttentionKernel(query="mean"), torch.Generator().manual_seed(0)
    table, positions = (torch.randn(4, 2, generator=torch_rng).double() for _ in range(2))
    module = rk.torch.Kernel(kernel)

    def entries(table, positions):
        tokens = rk.Tokens(IDS, table, positions=positions)
        return module(tokens, tokens[[2, 0]])

    torch.autograd.gradcheck(entries, (table.requires_grad_(), positions.requires_grad_()))
    embedding = torch.nn.Embedding.from_pretrained(table.detach().clone(), freeze=False)
    tokens = rk.Tokens(IDS, embedding)
    module(tokens).sum().backward()
    torch.optim.SGD(embedding.parameters(), lr=0.1).step()
    expected = kernel([embedding.weight.detach().numpy()[each] for each in IDS])
    assert_close(module(tokens).detach().numpy(), expected)
    with torch.no_grad():  # A plain kernel sees the table as it is now, too.
        assert_close(kernel(tokens[1:]), expected[1:, 1:])
    with pytest.raises(InputError, match=r"rk\.torch\.Kernel"):
        kernel(tokens)


def test_an_embedding_keeps_its_options_and_may_thaw():
    torch.manual_seed(0)
    embedding = torch.nn.Embedding(4, 2, padding_idx=0, sparse=True).requires_grad_(False)
    tokens, module = rk.Tokens(IDS, embedding), rk.torch.Kernel(rk.AttentionKernel())
    embedding.requires_grad_(True)
    module(tokens).sum().backward()
    assert embedding.weight.grad.is_sparse
    assert embedding.weight.grad.to_dense().any(1).tolist() == [False, True, True, True]
    with pytest.raises(InputError, match="max_norm"):
        rk.Tokens(IDS, torch.nn.Embedding(4, 2, max_norm=1.0))


@pytest.mark.parametrize(("devices", "tolerance"), [(("cpu",), 1e-6), ((), 1e-2)])
def test_float32_resolves_nearly_equal_tokens_under_autocast(devices, tolerance, monkeypatch):
    monkeypatch.setattr(tiles, "COMPILED_DEVICES", devices)
    module, x = rk.torch.Kernel(rk.TransformerKernel(2)), torch.tensor(1e-3 * X).float()
    weights, results = torch.arange(36.0).sin().view(6, 6), []
    for each in (x.double().requires_grad_(), x.requires_grad_()):
        with torch.autocast("cpu"):
            (gram := module(each)).backward(weights.to(each))
        results.append((gram.detach().double().numpy(), each.grad.double().numpy()))
    assert_close(results[1][0], results[0][0], 1e-5)
    assert_close(results[1][1], results[0][1], tolerance)


def test_a_gradient_that_a_zero_token_would_lose_is_refused():
    x = torch.tensor([[[1.0], [0.0]]], requires_grad=True)
    linear = rk.NetworkKernel([rk.layers.MLP("identity", norm=False)])
    for kernel in (linear, rk.SmoothAttentionKernel("sigmoid", offset=0)):
        with pytest.raises(InputError, match="zero token, which has no direction"):
            rk.torch.Kernel(kernel)(x).sum().backward()


def test_one_hot_tokens_and_text():
    kernel, positions = rk.ExpAttentionKernel(0.3), np.arange(10.0).reshape(5, 2) / 10
    module = rk.torch.Kernel(kernel, "bias")
    x, y = (rk.Tokens(each, positions=positions) for each in (["GAT", "TACCA"], ["AXG"]))
    assert_close(module(x, y).detach().numpy(), kernel(x, y))
    words = rk.Tokens([["a", "dog"], ["dog", "a", "a"]], {"dog": [1.0, 0], "a": [0.5, 0.5]})
    assert_close(module(words).detach().numpy(), kernel(words))
    assert module.float()(words).dtype == torch.float32
    with pytest.raises(InputError, match="one-hot ids, but those of X are one-hot text"):
        module(rk.Tokens(["AB"]), rk.Tokens(IDS))
    with pytest.raises(UnsupportedError, match="matrix as bias"):
        rk.torch.Kernel(rk.BiasedAttentionKernel(np.eye(4)))(rk.Tokens(IDS))


def test_the_kernel_of_a_module_has_gradients():
    torch.manual_seed(0)
    kernel = rk.from_torch(torch.nn.TransformerEncoderLayer(32, 2, norm_first=True))
    x, module = torch.randn(2, 3, 32).double().requires_grad_(), rk.torch.Kernel(kernel, "scale")
    assert_close(module(x).detach().numpy(), kernel(x.detach()))
    torch.autograd.gradcheck(module, x, fast_mode=True)
    with pytest.raises(InputError, match="d=32"):
        module(X)


def test_a_plain_kernel_refuses_to_drop_a_gradient():
    x, kernel = torch.tensor(X, requires_grad=True), rk.AttentionKernel()
    bias = rk.BiasedAttentionKernel(torch.eye(3, requires_grad=True))
    for call in (kernel, kernel.diag, rk.Sequences, lambda x: kernel([*x]), lambda x: bias(X)):
        with pytest.raises(InputError, match=r"^A tensor requires.*rk\.torch\.Kernel.*detach"):
            call(x)
        with torch.no_grad():
            call(x)
    assert_close(kernel(x.detach()), kernel(X))


def test_a_second_derivative_is_refused():
    x = torch.tensor(X, requires_grad=True)
    with pytest.raises(UnsupportedError, match="second derivatives"):
        torch.autograd.grad(rk.torch.Kernel(rk.MLPKernel())(x).sum(), x, create_graph=True)


def test_the_backward_pass_keeps_only_the_tokens():
    x, saved = torch.tensor(X, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        rk.torch.Kernel(rk.TransformerKernel(2))(x)
    assert 0 < max(saved) <= X.size


@pytest.mark.parametrize("devices", [("cpu",), ()], ids=["compiled", "device"])
def test_bad_input_is_named(devices, monkeypatch):
    monkeypatch.setattr(tiles, "COMPILED_DEVICES", devices)
    x, real = torch.tensor(X), np.ones((6, 4))
    holed, padded, lonely = x.clone(), x.clone(), real.copy()
    holed[3, 1, 0], padded[1:, 2:], lonely[2, 1:] = torch.nan, 0, 0
    module = rk.torch.Kernel(rk.AttentionKernel())
    assert module(x[:0], x).shape == (0, 6)
    assert module.diag(x[:0]).shape == (0,)
    for call, message in [
        (lambda: module(x[0]), r"shape \(n, tokens, d\)"),
        (lambda: module(x.long()), r"rk\.Tokens"),
        (lambda: module(x.half()), "float32 or float64"),
        (lambda: module(rk.PerToken(X)), "is a PerToken"),
        (lambda: module(x, x[..., :2]), "d=2.* but X of d=3"),
        (lambda: module(x, x.float()), "float32"),
        (lambda: module(x, torch.tensor(real)), "Y must have shape"),
        (lambda: module(holed), "Sequence 3 of X holds NaN"),
        (lambda: module(padded), "padd"),
        (lambda: module(x, mask=real[:, 1:]), r"mask must have shape \(6, 4\)"),
        (lambda: module(x, mask=real * -1e9), "true or false"),
        (lambda: module(x, mask=0 * real), "Sequence 0 of X has no tokens"),
        (lambda: module(x, x, mask_y=lonely), "Sequence 2 of Y has one token"),
        (lambda: module(x, mask_y=real), "Y is not"),
        (lambda: module(rk.Tokens(IDS), mask=real), "from_padded"),
        (lambda: rk.torch.Kernel(rk.MLPKernel())(x, mask=lonely), "length"),
        (lambda: rk.torch.Kernel(rk.MLPKernel())(x, x[:, 1:]), "length"),
        (lambda: rk.torch.Kernel(rk.BiasedAttentionKernel(np.eye(2)))(x), "bias must be"),
        (lambda: rk.torch.Kernel(rk.TransformerKernel(offset=0))(padded, mask=real), "zero"),
        (lambda: rk.torch.Kernel(rk.NetworkKernel([rk.layers.Attention(scale=3)]))(x), "scale"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(NumericalError, match="overflows"):
        rk.torch.Kernel(rk.ExpAttentionKernel())(10 * x)


def test_what_has_no_pytorch_form_is_named():
    for kernel in [
        rk.AttentionKernel().finite(4),
        rk.AttentionKernel().finite(4).ntk(),
        rk.SetKernel() + rk.SoftmaxAttentionKernel(),
        rk.SmoothAttentionKernel(np.sin),
    ]:
        with pytest.raises(UnsupportedError, match=r"(finite|Softmax|Smooth).* has no PyTorch"):
            rk.torch.Kernel(kernel)
    for name in ("query", "tol", "biass"):
        with pytest.raises(ParameterError, match=r"among \['bias', 'weight_variance', 'offset'\]"):
            rk.torch.Kernel(rk.SmoothAttentionKernel(), [name])
    with pytest.raises(ParameterError, match="mlp_gain must be above 0 if it is learned"):
        rk.torch.Kernel(rk.TransformerKernel(mlp_gain=0), ["mlp_gain"])


def test_gpytorch_gets_batches_and_diagonals():
    plain, x = rk.BiasedAttentionKernel(), torch.tensor(X).flatten(1)
    kernel, gram = rk.torch.GPyTorchKernel(plain, (4, 3), ["bias"]).double(), plain(X)
    with torch.no_grad():
        batched = kernel(x.view(2, 1, 3, -1), x[:2]).to_dense()
        assert_close(batched.numpy(), gram[:, :2].reshape(2, 1, 3, 2))
        assert_close(kernel(x.view(2, 3, -1), diag=True).numpy(), gram.diagonal().reshape(2, 3))
        assert_close(kernel(x, x.flip(0), diag=True).numpy(), gram[:, ::-1].diagonal())
        assert_close(kernel(x).diagonal().numpy(), gram.diagonal())
    with pytest.raises(InputError, match=r"11 columns, but the shape is \(4, 3\)"):
        kernel(x[:, 1:]).to_dense()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("learn", [(), ["bias"]])
def test_gpytorch_sees_one_type(dtype, learn):
    inner = rk.torch.GPyTorchKernel(rk.BiasedAttentionKernel(), (4, 3), learn, batch_shape=(2,))
    kernel, x = gpytorch.kernels.ScaleKernel(inner), torch.tensor(X, dtype=dtype).flatten(1)
    kernel = kernel.double() if dtype == torch.float64 else kernel
    sample = gpytorch.distributions.MultivariateNormal(x[:, :2].T, kernel(x)).rsample()
    assert (sample.shape, sample.dtype, kernel(x).dtype) == ((2, 6), dtype, dtype)
    assert inner.forward(x[:0], x).shape == (2, 0, 6)


def test_an_exact_process_has_the_likelihood_of_numpy_and_its_gradient():
    x, y = torch.tensor(X).flatten(1), torch.tensor(X[:, 1, 0])
    kernel = rk.torch.GPyTorchKernel(rk.BiasedAttentionKernel(0.5), (4, 3), ["bias"]).double()

    class Model(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], kernel(x))

    def by_numpy(bias):
        gram = rk.BiasedAttentionKernel(bias)(X) + noise.noise.item() * np.eye(6)
        fit = X[:, 1, 0] @ np.linalg.solve(gram, X[:, 1, 0])
        return -(fit + np.linalg.slogdet(2 * np.pi * gram)[1]) / 12

    model = Model(x, y, noise := gpytorch.likelihoods.GaussianLikelihood().double())
    value = gpytorch.mlls.ExactMarginalLogLikelihood(noise, model)(model(x), y)
    value.backward()
    assert value.item() == pytest.approx(by_numpy(0.5), rel=1e-12)
    slope = (by_numpy(0.50001) - by_numpy(0.49999)) / 2e-5
    assert kernel.module.learned["bias"].grad.item() == pytest.approx(slope, rel=1e-6)
    ridge = rk.KernelRidge(kernel.to_kernel(), alpha=noise.noise.item(), fit_intercept=False)
    predicted = model.eval()(x[:2] * 0.9).mean.detach().numpy()
    assert_close(predicted, ridge.fit(X, y).predict(X[:2] * 0.9), 1e-10)


def test_a_variational_process_moves_its_inducing_sequences():
    x, y = torch.tensor(X).flatten(1), torch.tensor(X[:, 1, 0])
    variational, noise = gpytorch.variational, gpytorch.likelihoods.GaussianLikelihood().double()

    class Model(gpytorch.models.ApproximateGP):
        def __init__(self):
            law = variational.CholeskyVariationalDistribution(3, mean_init_std=1.0)
            super().__init__(variational.VariationalStrategy(self, x[:3].clone(), law))
            self.kernel = rk.torch.GPyTorchKernel(rk.AttentionKernel(), (4, 3))

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.kernel(x))

    torch.manual_seed(0)
    bound = gpytorch.mlls.VariationalELBO(noise, model := Model().double(), 6)
    bound(model(x), y).backward()
    points, values = model.variational_strategy.inducing_points, []
    for step in (1e-5, -2e-5):
        points.data[1, 5] += step
        values.append(bound(model(x), y).item())
    assert points.grad[1, 5].item() == pytest.approx((values[0] - values[1]) / 2e-5, rel=1e-5)


@pytest.mark.slow
def test_pytorch_is_loaded_only_on_use_and_is_named_if_missing():
    program = """
import sys
from rfkernels import *
import rfkernels as rk
rk.torch, rk.AttentionKernel()([[[1.0], [2.0]]])
assert "torch" not in sys.modules and "torch" not in globals()
sys.modules["torch"] = None
rk.torch.Kernel
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.endswith("from the 'torch' extra. Run: pip install torch\n")
