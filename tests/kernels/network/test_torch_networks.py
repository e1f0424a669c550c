"""Real PyTorch networks approach the kernels, and lie far from those of other networks.

Every entry between two tokens must be within a band of 4.5 standard errors, plus a share of the
diagonal: the measured error of standard softmax, and 2 / width for the bias of a finite width.
"""

import copy
import importlib

import numpy as np
import pytest

import rfkernels as rk

pytestmark = pytest.mark.slow

WIDTH = 128
# By the scale of the scores, for the NNGP and the NTK.
SOFTMAX_ERRORS = {0.31: (0.0003, 0.003), 0.5: (0.003, 0.012), 1: (0.008, 0.06), 2: (0.03,)}
IDS = np.array([[1, 2, 3, 1], [3, 1, 4, 2]])
# Four tokens of unequal sizes and angles. The second sequence shares three, in other places.
TABLE = np.array([[1.0, 0, 0, 0], [0.3, 0.9, 0, 0], [-0.4, 0, 0.8, 0], [0, 0.2, 0.2, 0.5]])
X = TABLE[IDS - 1]


@pytest.fixture(scope="module")
def twins():
    torch = importlib.import_module("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield importlib.import_module("torch_networks")
    torch.set_num_threads(threads)


def assert_tells_apart(sampled, kernel, wrong, tokens):
    """`kernel` lies within the band, and `wrong` is more than twice as far off."""
    sharpest = max(each.scale for each in kernel.layers if isinstance(each, rk.layers.Attention))
    errors = next(errors for scale, errors in SOFTMAX_ERRORS.items() if sharpest <= 1.02 * scale)
    for tangent, (mean, standard_error) in enumerate(sampled):
        right, other = ((k.ntk() if tangent else k)(rk.PerToken(tokens)) for k in (kernel, wrong))
        sizes = np.sqrt(np.outer(right.diagonal(), right.diagonal()))
        band = 4.5 * standard_error + (errors[tangent] + 2 / WIDTH) * sizes
        assert np.max(np.abs(right - mean) / band) < 1
        assert np.max(np.abs(other - mean) / band) > 2


def attention(**options):
    return "Attention", {"scale": 0.5} | options


def mlp(activation="relu", **options):
    return "MLP", {"activation": activation} | options


def block(**options):
    return [attention(**options), mlp(**options)]


def smooth(activation, **options):
    return [attention(gain=0.5), mlp(activation, skip=0.2, **options)]


def alone(**options):
    return [attention(skip=0.0, **options)]


NORM = "Norm", {}
POST_NORM = [attention(norm=False, gain=6.0), NORM, mlp(norm=False, gain=2.0), NORM]
# Each network, and the nearest one without its feature.
FEATURES = {
    "pre-norm": (block(), block(norm=False)),
    "post-norm": (POST_NORM, [attention(gain=6.0), mlp(gain=2.0), NORM]),
    "no norm": (block(norm=False), block()),
    "skip weight": (block(skip=0.7), block()),
    "GELU": (smooth("gelu", scale=0.7), smooth("relu", scale=0.7)),
    "SiLU": (smooth("silu"), smooth("gelu")),
    "tanh": (smooth("tanh"), smooth("erf")),
    "gated": (smooth("silu", gated=True), smooth("silu")),
    "causal": (alone(causal=True), alone()),
    "window": (alone(window=2), alone(window=3)),
    "ALiBi": (alone(slopes=[2.0, 0.25]), alone()),
    "rotary": (alone(scale=1.0, rotary=[1.5, 0.7]), alone(scale=1.0)),
    "standard softmax": (alone(scale=1.0), alone(scale=1.0, scores="softmax")),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_feature(twins, feature):
    sampled = twins.sample(lambda: twins.plain(FEATURES[feature][0], X, WIDTH), 400)
    kernel, wrong = (
        rk.NetworkKernel([getattr(rk.layers, kind)(**options) for kind, options in layers])
        for layers in FEATURES[feature]
    )
    assert_tells_apart(sampled, kernel, wrong, X)


def config_of(name, **options):
    """Two blocks, whose scores have the scale 0.31 that they have in GPT-2 small and BERT base."""
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"n_inner" if name == "GPT2" else "intermediate_size": 2 * WIDTH}
    sizes |= {"vocab_size": 16, "max_position_embeddings": 16, "bos_token_id": 1, "eos_token_id": 2}
    sizes |= {"initializer_range": 0.02 * (768 / WIDTH) ** 0.5}
    return getattr(importlib.import_module("transformers"), f"{name}Config")(**sizes | options)


def sample_config(twins, config, count, tangent):
    transformers = importlib.import_module("transformers")

    def draw():
        model = transformers.AutoModel.from_config(config).eval()
        model.pooler = None
        states = model(twins.torch.tensor(IDS), use_cache=False).last_hidden_state
        return states, twins.matrices_of(model)

    return twins.sample(draw, count, tangent)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("GPT2", {"is_causal": False}),
        ("Bert", {"hidden_act": "sigmoid"}),
        ("Llama", {"is_causal": False}),
    ],
    ids=["GPT-2", "BERT", "Llama"],
)
def test_language_model(twins, name, other):
    config = config_of(name)
    kernels = rk.from_torch(config), rk.from_torch(config_of(name, **other))
    assert_tells_apart(sample_config(twins, config, 200, True), *kernels, rk.Tokens(IDS))


ONE = {"num_hidden_layers": 1}
SHARP = ONE | {"initializer_range": (2 / WIDTH) ** 0.5, "intermediate_size": 8}
FAST = {"rope_type": "default", "rope_theta": 0.3}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "attention_factor": 2.0}


@pytest.mark.parametrize(
    ("name", "both", "option"),
    [
        ("GPT2", ONE, {"activation_function": "sigmoid"}),
        ("GPT2", ONE | {"activation_function": "sigmoid"}, {"n_inner": 8}),
        ("GPT2", ONE, {"is_causal": False}),
        ("GPT2", ONE | {"initializer_range": 0.05, "n_inner": 8}, {"scale_attn_weights": False}),
        ("Bert", SHARP, {"is_decoder": True}),
        ("Llama", ONE, {"is_causal": False, "attention_bias": True, "mlp_bias": True}),
        ("Llama", ONE, {"head_dim": 8, "num_key_value_heads": 2}),
        ("Llama", SHARP | {"is_causal": False}, {"rope_parameters": FAST}),
        ("Llama", SHARP | {"initializer_range": (0.5 / WIDTH) ** 0.5}, {"rope_parameters": YARN}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_option_of_a_config(twins, name, both, option):
    config = config_of(name, **both | copy.deepcopy(option))
    kernels = rk.from_torch(config), rk.from_torch(config_of(name, **both))
    assert_tells_apart(sample_config(twins, config, 300, False), *kernels, rk.Tokens(IDS))


@pytest.mark.parametrize("norm_first", [False, True], ids=["post-norm", "pre-norm"])
def test_encoder(twins, rng, norm_first):
    torch, nn = twins.torch, twins.nn
    # A mean of the coordinates must not matter to a pre-norm encoder with a final norm.
    centred = 0.5 * X @ rng.normal(size=(4, WIDTH))
    centred -= centred.mean(-1, keepdims=True)
    means = norm_first * rng.normal(size=(*IDS.shape, 1))

    def build(norm_first):
        blocks = [
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, batch_first=True, norm_first=norm_first)
            for _ in range(2)
        ]
        encoder = nn.TransformerEncoder(blocks[0], 2, nn.LayerNorm(WIDTH), False)
        encoder.layers = nn.ModuleList(blocks)
        return encoder.eval()

    def draw():
        encoder, before = build(norm_first), torch.eye(WIDTH, requires_grad=True)
        states = encoder(torch.tensor(centred).float() @ before + torch.tensor(means).float())
        return states, [(before, 1 / WIDTH), *twins.matrices_of(encoder)]

    with torch.random.fork_rng():
        torch.manual_seed(0)
        kernel, wrong = rk.from_torch(build(norm_first)), rk.from_torch(build(not norm_first))
    wrong = rk.NetworkKernel(kernel.layers if norm_first else wrong.layers, scale=wrong.scale)
    assert_tells_apart(twins.sample(draw, 300), kernel, wrong, centred + means)
