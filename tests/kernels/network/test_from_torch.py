"""What `from_torch` reads from a module or a config, and what it refuses.

test_torch_networks.py compares the kernels with sampled networks. Hugging Face's models take
seconds to import, so the tests that build one are marked slow.
"""

import copy
import importlib
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import clone

import rfkernels as rk
from rfkernels.exceptions import InputError, ParameterError, UnsupportedError
from rfkernels.layers import MLP, Attention, Norm

IDS = rk.Tokens([[5, 1, 5, 2], [2, 7]])
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 32}
SMALL |= {"intermediate_size": 96, "bos_token_id": 1, "eos_token_id": 2}


@pytest.fixture
def torch():
    torch = importlib.import_module("torch")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield torch


@pytest.fixture
def hf(torch):
    return importlib.import_module("transformers")


def layer(torch, d=64, **options):
    return torch.nn.TransformerEncoderLayer(d, 2, 2 * d, batch_first=True, **options)


def encoder(torch, depth=1, norm=None, **options):
    return torch.nn.TransformerEncoder(layer(torch, **options), depth, norm, False)


def assert_same_layers(kernel, layers, tolerance=1e-12):
    assert [*map(type, kernel.layers)] == [*map(type, layers)]
    for found, expected in zip(kernel.layers, layers, strict=True):
        for name, value in expected.get_params().items():
            is_real = isinstance(value, float | np.ndarray)
            assert getattr(found, name) == (pytest.approx(value, tolerance) if is_real else value)


def test_gpt2_small(hf):
    kernel, v = rk.from_torch(hf.GPT2Config(layer_norm_epsilon=0.0), pooling="last"), 0.3072
    attention = Attention(scale=v, gain=v / 24**0.5, causal=True)
    mlp = MLP("gelu", scale=v**0.5, gain=0.02 * (3072 / 24) ** 0.5)
    assert_same_layers(kernel, [attention, mlp] * 12 + [Norm()])
    assert isinstance(kernel, rk.NetworkKernel)
    assert (kernel.scale, kernel.offset, kernel.positions) == (0.02, 0, 1024)
    assert (kernel.pooling, kernel.traits.causal) == ("last", True)


def test_bert_base(hf):
    kernel, v = rk.from_torch(hf.BertConfig()), 0.3072
    mlp = MLP("gelu", scale=v**0.5, gain=0.02 * 3072**0.5, norm=False)
    block = [Attention(scale=v, gain=v, norm=False), Norm(), mlp, Norm()]
    assert_same_layers(kernel, [Norm(), *block * 12], 1e-8)
    assert (kernel.scale, kernel.offset, kernel.positions) == (0.02, 1, 512)


@pytest.mark.slow
def test_llama(hf):
    kernel, v = rk.from_torch(hf.LlamaConfig(rms_norm_eps=0.0)), 1.6384
    attention = Attention(scale=v, gain=v, causal=True, rotary=1e4 ** -(np.arange(64) / 64))
    mlp = MLP("silu", scale=v**0.5, gain=0.02 * 11008**0.5, gated=True)
    assert_same_layers(kernel, [attention, mlp] * 32 + [Norm()], 1e-6)
    assert (kernel.scale, kernel.offset, kernel.positions) == (0.02, 0, None)


@pytest.mark.slow
@pytest.mark.parametrize("by_size", [False, True])
@pytest.mark.parametrize("by_depth", [False, True])
def test_gpt2_scales_its_scores_as_the_model_does(hf, by_size, by_depth):
    options = {"scale_attn_weights": by_size, "scale_attn_by_inverse_layer_idx": by_depth}
    model = hf.GPT2Model(hf.GPT2Config(**SMALL, **options, layer_norm_epsilon=0.0))
    # A query times a key has the standard deviation (0.02^2 * 64) * sqrt(16).
    expected = [0.02**2 * 64 * 4 * block.attn.scaling for block in model.h]
    assert [each.scale for each in rk.from_torch(model).layers[:-1:2]] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "field", "variance"),
    [("GPT2Config", "layer_norm_epsilon", 8e-4), ("BertConfig", "layer_norm_eps", 12e-4)],
)
def test_the_first_eps_is_exact(hf, name, field, variance):
    """A lone token attends to itself, so the first layer's variance is known."""
    config, v = getattr(hf, name)(**{field: 2e-5}), 0.3072
    normed = variance / (variance + 2e-5)
    after = rk.from_torch(config).by_layer(rk.Tokens([[3]]))[:, 0, 0]
    if name == "GPT2Config":
        assert after[1] == pytest.approx(variance + v**2 / 24 * normed, rel=1e-12)
    else:
        assert after[2] == pytest.approx(normed * (1 + v**2), rel=1e-12)


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("GPT2Config", {"add_cross_attention": True}, "add_cross_attention=True"),
        ("GPT2Config", {"activation_function": "quick_gelu"}, "quick_gelu"),
        ("GPT2Config", {"initializer_range": 0.002}, "eps=1e-05 beside"),
        ("GPT2Config", {"initializer_range": 0.0}, "initializer_range=0"),
        ("BertConfig", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("BertConfig", {"is_causal": True}, "is_causal=True"),
        ("BertConfig", {"hidden_act": "relu2"}, "relu2"),
        ("LlamaConfig", {"sliding_window": 4}, "sliding_window=4"),
        ("LlamaConfig", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("RobertaConfig", {}, "RobertaConfig"),
        ("MistralConfig", {}, "MistralConfig"),
    ],
)
def test_configs_that_are_refused(hf, name, options, named):
    with pytest.raises(UnsupportedError, match=named):
        rk.from_torch(getattr(hf, name)(**options))


def test_other_things_are_refused(torch, hf):
    subclass = type("GPT2Config", (hf.GPT2Config,), {})()
    own_layer = type("Mine", (torch.nn.TransformerEncoderLayer,), {})(8, 2)
    decoder = torch.nn.TransformerDecoderLayer(8, 2)
    for other in (subclass, own_layer, decoder, "gpt2", hf.GPT2Config, None):
        name = (other if isinstance(other, type) else type(other)).__name__
        with pytest.raises(UnsupportedError, match=f"express {name}. It takes"):
            rk.from_torch(other)
    with pytest.raises(ParameterError, match="pooling"):
        rk.from_torch(hf.GPT2Config(), pooling="max")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "GPT2Model",
        "GPT2LMHeadModel",
        "BertModel",
        "BertForMaskedLM",
        "BertForSequenceClassification",
        "LlamaModel",
        "LlamaForCausalLM",
    ],
)
def test_a_model_is_taken_until_it_is_trained(torch, hf, name, tmp_path):
    kind = getattr(hf, name)
    config, ids = kind.config_class(**SMALL), torch.tensor([[5, 1, 5, 2]])
    model, expected = kind(config), rk.from_torch(config)(IDS)
    with torch.device("meta"):
        empty = kind(config)
    output = model(ids, output_hidden_states=True)[0]  # This installs the library's own hooks.
    model.save_pretrained(tmp_path)
    for same in (
        model,
        empty,
        kind.from_pretrained(tmp_path),
        copy.deepcopy(model).eval().bfloat16(),
    ):
        assert np.array_equal(rk.from_torch(same)(IDS), expected)

    output.flatten()[1].backward()
    torch.optim.Adam(model.parameters(), 1e-4).step()
    with pytest.raises(UnsupportedError, match=r"has moved.*Pass model\.config"):
        rk.from_torch(model)
    assert np.array_equal(rk.from_torch(model.config)(IDS), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda m: m.layers[1].mlp.up_proj.weight.data.mul_(1.2), "layers.1.mlp.up_proj.weight of"),
        (lambda m: m.layers[0].self_attn.o_proj.weight.data[:, :16].zero_(), "o_proj.weight"),
        (lambda m: m.layers.pop(1), "without layers.1"),
        (lambda m: m.layers.__setitem__(1, copy.deepcopy(m.layers[0])), "layer_idx"),
        (lambda m: m.layers[1].load_state_dict(m.layers[0].state_dict()), "a copy of layers.0"),
        (lambda m: setattr(m.layers[0].self_attn, "scaling", 1.0), "changed scaling"),
        (lambda m: setattr(m.config, "hidden_act", "relu"), "act_fn"),
        (lambda m: m.rotary_emb.inv_freq.mul_(0.5), "inv_freq"),
    ],
)
def test_changed_models_are_refused(hf, change, named):
    change(model := hf.LlamaModel(hf.LlamaConfig(**SMALL)))
    with pytest.raises(UnsupportedError, match=named):
        rk.from_torch(model)


def test_a_language_model_takes_its_own_ids(hf):
    kernel = rk.from_torch(hf.BertConfig(num_hidden_layers=1))
    with pytest.raises(InputError, match="Sequence 1 of Y has the model's padding id 0"):
        kernel.ntk()(IDS, rk.Tokens([[4, 2], [3, 0, 1]]))
    padded = rk.Tokens.from_padded([[5, 1, 5, 2], [2, 7, 0, 0]], [[1, 1, 1, 1], [1, 1, 0, 0]])
    assert np.array_equal(kernel(padded), kernel(IDS))
    unpadded = rk.from_torch(hf.BertConfig(num_hidden_layers=1, pad_token_id=None))
    assert unpadded(rk.Tokens([[5, 0, 5, 2], [2, 7]])) == pytest.approx(kernel(IDS))
    for other in (
        np.ones((2, 3, 768)),
        rk.Tokens(IDS, np.eye(8)),
        rk.Tokens(IDS, positions=np.eye(4)),
    ):
        with pytest.raises(InputError, match=r"takes rk.Tokens\(ids\)"):
            kernel(other)


@pytest.mark.parametrize("norm_first", [False, True])
def test_an_encoder_layer_has_the_scales_of_its_constructor(torch, norm_first):
    """Xavier's law over the three stacked matrices, and a variance of 1 / (3 inputs) elsewhere."""
    kernel = rk.from_torch(layer(torch, 256, norm_first=norm_first, activation="gelu"))
    attention = Attention(scale=1 / 2, gain=6**-0.5, norm=norm_first)
    mlp = MLP("gelu", scale=3**-0.5, gain=3**-0.5, norm=norm_first)
    layers = [attention, mlp] if norm_first else [attention, Norm(), mlp, Norm()]
    assert_same_layers(kernel, layers, 0.01)
    assert kernel.scale == 1 / 16


def test_copied_layers_are_refused_with_a_remedy_that_works(torch):
    module = encoder(torch, 3, d=256)
    with pytest.raises(UnsupportedError, match=r"layers\.1.* a copy of layers\.0") as caught:
        rk.from_torch(module)
    exec(str(caught.value).partition("\n")[2], {"module": module, "torch": torch})
    mlp = MLP(scale=(2 / 3) ** 0.5, gain=(4 / 3) ** 0.5, norm=False)
    block = [Attention(scale=0.5, gain=0.5**0.5, norm=False), Norm(), mlp, Norm()]
    assert_same_layers(rk.from_torch(module), block * 3, 0.01)


def test_scales_are_those_that_the_weights_have(torch):
    module = layer(torch, 256, norm_first=True, bias=False, activation=torch.nn.SiLU())
    stds = (0.01, 0.02, 0.03, 0.04, 0.05, 0.0)
    matrices = (*module.self_attn.in_proj_weight.data.chunk(3), module.self_attn.out_proj.weight)
    for weight, std in zip(
        (*matrices, module.linear1.weight, module.linear2.weight), stds, strict=True
    ):
        torch.nn.init.normal_(weight, std=std)
    layers = [Attention(scale=0.0512, gain=0.3072), MLP("silu", scale=0.8, gain=0.0)]
    assert_same_layers(rk.from_torch(module), layers, 0.015)


@pytest.mark.parametrize("d", [2, 4, 8, 16, 64])
def test_new_weights_are_never_refused(torch, d):
    for i in range(20):
        module = torch.nn.TransformerEncoderLayer(d, 2, (d, 4 * d, 2048)[i % 3])
        if i % 2:
            torch.nn.init.normal_(module.self_attn.in_proj_weight)
        assert len(rk.from_torch(module).layers) == 4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("m.norm = nn.RMSNorm(64)", "RMSNorm as norm"),
        ("m.norm = nn.LayerNorm((4, 64))", "normalized_shape"),
        ("m.norm = nn.LayerNorm(64, eps=0.1)", "eps=0.1"),
        ("m.layers = nn.ModuleList([b, b])", "a copy of"),
        ("m.layers.append(nn.Identity())", "Identity"),
        ("m.to('meta')", "meta device"),
        ("b.norm2 = nn.Identity()", "Identity as layers.0.norm2"),
        ("b.self_attn.add_zero_attn = True", "add_zero_attn"),
        ("b.self_attn = nn.MultiheadAttention(64, 2, add_bias_kv=True)", "bias_k"),
        ("b.linear1 = nn.Sequential(b.linear1)", "Sequential"),
        ("b.activation_relu_or_gelu, b.activation = 0, nn.functional.elu", "activation='elu'"),
        ("b.activation_relu_or_gelu, b.activation = 0, lambda x: x.relu()", "lambda"),
        ("b.activation = nn.functional.gelu", "activation_relu_or_gelu"),
        ("b.linear1.register_forward_hook(lambda *given: 2 * given[2])", "hook on layers.0.lin"),
        ("nn.utils.parametrizations.weight_norm(b.linear1)", "ParametrizedLinear"),
        ("b.norm1.weight.data[3] = 1.001", "norm1.weight, which has moved from 1"),
        ("b.self_attn.out_proj.bias.data += 0.1", "out_proj.bias, which has moved from 0"),
        ("b.linear1.bias.data += 0.5", "linear1.bias, which is too large"),
        ("b.linear1.weight.data += 0.02", "linear1.weight, whose entries"),
        ("b.linear1.weight.data[:20] *= 3", "linear1.weight, whose entries"),
        ("b.linear1.weight.data[0, 0] = float('nan')", "linear1"),
        ("nn.init.eye_(b.self_attn.out_proj.weight)", "out_proj.weight, whose entries"),
        ("nn.init.orthogonal_(b.self_attn.out_proj.weight)", "out_proj.weight, whose entries"),
        ("w = b.self_attn.in_proj_weight.data; w[64:128] = 2 * w[:64]", r"\[k\], which is a copy"),
    ],
)
def test_changed_encoders_are_refused(torch, change, named):
    module = encoder(torch)
    exec(change, {"m": module, "b": module.layers[0], "nn": torch.nn})
    with pytest.raises(UnsupportedError, match=named):
        rk.from_torch(module)


def test_the_mean_of_a_vector_is_ignored_or_refused_as_the_module_demands(torch, rng):
    X = rng.normal(size=(2, 3, 64))
    shifted = X + 2 * (np.arange(2) == 1)[:, None, None]
    for norm_first in (False, True):
        for norm in (None, torch.nn.LayerNorm(64)):
            module = encoder(torch, 1, norm, norm_first=norm_first).eval()
            a, b = (module(torch.tensor(each).float()) for each in (X, shifted))
            kernel = rk.from_torch(module)
            if torch.allclose(a, b, atol=1e-4):
                assert kernel(shifted) == pytest.approx(kernel(X))
            else:
                with pytest.raises(InputError, match=r"Sequence 1 of X .* mean far from 0"):
                    kernel(shifted)


def test_an_encoder_takes_its_own_vectors(torch, rng):
    kernel, table = rk.from_torch(layer(torch)), rng.normal(size=(8, 64))
    assert kernel(rk.Tokens(IDS, table)) == pytest.approx(kernel([table[ids] for ids in IDS]))
    for other in (IDS, rng.normal(size=(2, 3, 63))):
        with pytest.raises(InputError, match="d=64"):
            kernel(other)
    with pytest.raises(InputError, match="eps counts"):
        kernel(0.001 * table[np.newaxis])


def test_models_are_cloned_fitted_and_saved(torch, hf, rng, tmp_path):
    ids = rk.Tokens([rng.integers(1, 9, size=2 + i % 4) for i in range(12)])
    cases = (hf.BertConfig(num_hidden_layers=1), ids), (layer(torch), rng.normal(size=(12, 3, 64)))
    for source, X in cases:
        kernel, y = rk.from_torch(source), rng.normal(size=12)
        rk.save(clone(rk.KernelRidge(kernel, alpha=0.1)).fit(X, y), tmp_path / "model.npz")
        loaded = rk.load(tmp_path / "model.npz")
        assert repr(loaded.kernel.padding) == repr(kernel.padding)
        assert loaded.predict(X) == pytest.approx(
            rk.KernelRidge(kernel, alpha=0.1).fit(X, y).predict(X)
        )
        assert kernel.finite(8)(X, X[:0]).shape == (12, 0)


@pytest.mark.slow
def test_torch_is_not_imported():
    program = "import sys; from rfkernels import *; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
