"""`from_torch`: the layers and scales of a PyTorch transformer at initialisation."""

import copy
import math
from importlib import import_module
from typing import Any

import numpy as np

from rfkernels._kernels.network.attention import Attention
from rfkernels._kernels.network.kernel import NetworkKernel
from rfkernels._kernels.network.layer import NetworkLayer, Norm
from rfkernels._kernels.network.mlp import MLP
from rfkernels._kernels.network.module_checks import CHANCE, check_parts, deviations, expressible
from rfkernels._kernels.network.module_kernel import LARGEST_EPS, ModuleKernel

_LLAMA = "transformers.models.llama.modeling_llama"
_GELUS = "gelu gelu_python gelu_new gelu_fast gelu_accurate gelu_pytorch_tanh gelu_python_tanh"
_ACTIVATIONS = dict.fromkeys(_GELUS.split(), "gelu") | {"swish": "silu", "linear": "identity"}
_ACTIVATIONS |= {name: name for name in ("relu", "silu", "tanh", "sigmoid")}
_REDRAW = """This overwrites all weights, and draws matrices as nn.Transformer does:
for name, weight in module.named_parameters():
    if weight.dim() > 1:
        torch.nn.init.xavier_uniform_(weight)
    else:
        torch.nn.init.constant_(weight, name.endswith("weight"))"""


def from_torch(module_or_config: object, *, pooling: str = "mean") -> NetworkKernel:
    """Return the kernel of a PyTorch transformer at initialisation, in evaluation mode.

    Between two tokens it is the mean product of their last hidden states' coordinates, in the
    limit of infinite width at the model's own scales. A head is left out.

    Parameters
    ----------
    module_or_config : module or config
        A ``nn.TransformerEncoder`` or ``nn.TransformerEncoderLayer``, whose scales are measured
        from its weights. Or Hugging Face's GPT-2, BERT or Llama, as a config or an untrained model.
    pooling : {"mean", "first", "last"}
        The tokens that the output reads. With a `PerToken`, every token has its own output.

    Returns
    -------
    NetworkKernel
        That of a language model takes ``Tokens(ids)``. That of an encoder takes the module's input
        vectors, as (n, tokens, d_model), and its `ntk` also trains a linear map before the module.

    Raises
    ------
    UnsupportedError
        For any other architecture or option, and for weights that are no independent draws.

    Examples
    --------
    >>> import rfkernels as rk
    >>> from transformers import GPT2Config  # doctest: +SKIP
    >>> kernel = rk.from_torch(GPT2Config(), pooling="last")  # doctest: +SKIP
    >>> kernel(rk.Tokens([[464, 3290, 318], [464, 3797]])).shape  # doctest: +SKIP
    (2, 2)
    """
    source: Any = module_or_config
    if _is(source, "torch", "TransformerEncoder", "TransformerEncoderLayer"):
        kernel = _of_encoder(source)
    else:
        is_model = type(source).__module__.startswith("transformers.") and hasattr(source, "config")
        config = source.config if is_model else source
        expressible(
            _is(config, "transformers", "GPT2Config", "BertConfig", "LlamaConfig"),
            f"{getattr(source, '__name__', type(source).__name__)}. It takes an instance of "
            "nn.TransformerEncoder, its layer, or Hugging Face's GPT-2, BERT or Llama, but no "
            "subclass or wrapper, which may compute otherwise",
        )
        kernel = _of_config(config)
        if is_model:
            _check_untrained(source.base_model, config)
    kernel.set_params(pooling=pooling)._checked()
    return kernel


def _is(value: object, package: str, *names: str) -> bool:
    """Whether it is of one of these very classes. This imports nothing."""
    return type(value).__module__.startswith(f"{package}.") and type(value).__name__ in names


def _block(attention: Attention, mlp: MLP, pre_norm: bool) -> list[NetworkLayer]:
    attention.norm = mlp.norm = pre_norm
    return [attention, mlp] if pre_norm else [attention, Norm(), mlp, Norm()]


def _of_config(config: Any) -> ModuleKernel:
    kind, std, depth = config.model_type, config.initializer_range, config.num_hidden_layers
    width, heads = config.hidden_size, config.num_attention_heads
    causal = config.is_decoder if kind == "bert" else getattr(config, "is_causal", True)
    plain = {"add_cross_attention": False, "position_embedding_type": "absolute"}
    for field, value in (plain | {"sliding_window": None, "is_causal": bool(causal)}).items():
        found = getattr(config, field, value)
        expressible(found == value, f"{field}={found!r} in a {type(config).__name__}")
    expressible(std > 0 and depth > 0, f"initializer_range={std} with {depth} layers")

    head_dim, rotary, sharpness = width // heads, None, np.ones(depth)
    if kind == "gpt2":
        hidden = config.n_inner or 4 * width
        activation, eps = config.activation_function, config.layer_norm_epsilon
        sharpness *= 1 if config.scale_attn_weights else math.sqrt(head_dim)
        sharpness /= np.arange(1, depth + 1) if config.scale_attn_by_inverse_layer_idx else 1
    else:
        hidden, activation = config.intermediate_size, config.hidden_act
        eps = config.layer_norm_eps if kind == "bert" else config.rms_norm_eps
    if kind == "llama":
        head_dim, rope = config.head_dim, config.rope_parameters["rope_type"]
        is_fixed = rope in ("default", "linear", "llama3", "yarn", "proportional")
        expressible(is_fixed, f"rope_type={rope!r}, whose angles may depend on the length")
        turns = import_module(_LLAMA).LlamaRotaryEmbedding(config)
        rotary = np.array(turns.inv_freq.tolist())
        expressible(2 * len(rotary) == head_dim, "a partial_rotary_factor, or an odd head_dim")
        sharpness *= turns.attention_scaling**2
    expressible(isinstance(activation, str) and activation in _ACTIVATIONS, f"{activation=}")

    # A token enters as a sum of this many embeddings, so the first norm's eps is a known factor.
    variance = {"llama": 1, "gpt2": 2, "bert": 3}[kind] * std**2
    expressible(eps <= LARGEST_EPS * variance, f"{eps=:g} beside embeddings of {variance=:.2g}")
    inward, outward = std * math.sqrt(width), _std_of("c_proj", config)
    layers: list[NetworkLayer] = [Norm()] if kind == "bert" else []
    for i, factor in enumerate(sharpness.tolist()):
        size = 1.0 if i else math.sqrt(variance / (variance + eps))
        attention = Attention(
            scale=factor * (size * inward) ** 2,
            gain=size * inward * outward * math.sqrt(heads * head_dim),
            skip=size if kind == "bert" else 1.0,
            causal=bool(causal),
            rotary=rotary,
        )
        mlp = MLP(_ACTIVATIONS[activation], scale=inward, gain=outward * math.sqrt(hidden))
        layers += _block(attention, mlp.set_params(gated=kind == "llama"), kind != "bert")
    padding = None if kind == "gpt2" else config.pad_token_id
    return ModuleKernel(
        layers if kind == "bert" else [*layers, Norm()],
        scale=std,
        offset=float(kind == "bert"),  # The embedding of token type 0.
        positions=None if kind == "llama" else config.max_position_embeddings,
        vocabulary=config.vocab_size,
        padding=padding and padding % config.vocab_size,
    )


def _std_of(name: str, config: Any) -> float:
    is_lowered = config.model_type == "gpt2" and "c_proj" in name
    return float(config.initializer_range / (math.sqrt(2 * config.n_layer) if is_lowered else 1))


def _check_untrained(model: Any, config: Any) -> None:
    remedy = "Pass model.config for the kernel of its architecture at initialisation."
    with import_module("torch").device("meta"):
        fresh = import_module("transformers").AutoModel.from_config(copy.deepcopy(config))
    if config.model_type == "bert" and model.pooler is None:
        fresh.pooler = None
    check_parts(model, fresh, remedy)
    if model.device.type == "meta":  # It has no weights yet.
        return
    if config.model_type == "llama":
        held = model.rotary_emb.inv_freq.cpu().float()
        is_same = type(model.rotary_emb)(config).inv_freq.allclose(held, rtol=0.01, atol=1e-7)
        expressible(is_same, "a changed rotary_emb.inv_freq", remedy)
    for name, (std, count) in deviations(model, remedy).items():
        expected = _std_of(name, config)
        is_close = abs(std / expected - 1) <= 0.01 + CHANCE / math.sqrt(2 * count)
        expressible(is_close, f"{name} of size {std:.3g}, as it starts at {expected:.3g}", remedy)


def _of_encoder(module: Any) -> ModuleKernel:
    torch = import_module("torch")
    nn, blocks = torch.nn, getattr(module, "layers", [module])
    final, layers = getattr(module, "norm", None), list[NetworkLayer]()
    expressible(len(blocks), "an encoder with no layers")
    expressible(not any(each.is_meta for each in module.parameters()), "weights on the meta device")
    for block in blocks:
        expressible(type(block) is nn.TransformerEncoderLayer, f"a layer of {type(block).__name__}")
        for part in (block.self_attn, block.linear1, block.norm1):  # `_twin` reads their sizes.
            is_plain = type(part) in (nn.MultiheadAttention, nn.Linear, nn.LayerNorm)
            expressible(is_plain, f"a {type(part).__name__} in an encoder's layer")
    d, twins = blocks[0].self_attn.embed_dim, [*map(_twin, blocks)]
    fresh = twins[0]  # Or for an encoder, a container with the same parts.
    if hasattr(module, "layers"):
        fresh = nn.ModuleDict({"layers": nn.ModuleList(twins)})
        if final is not None:
            fresh["norm"] = nn.LayerNorm(d, getattr(final, "eps", 0), device="meta")
    check_parts(module, fresh)
    eps = max(part.eps for part in module.modules() if type(part) is nn.LayerNorm)
    expressible(eps <= LARGEST_EPS, f"a LayerNorm with {eps=:g}")

    stds = {name: std for name, (std, _) in deviations(module, _REDRAW).items()}
    for i, block in enumerate(blocks):
        prefix, hidden = "" if block is module else f"layers.{i}.", block.linear1.out_features
        names = [f"self_attn.in_proj_weight[{part}]" for part in "qkv"]
        names += [f"{part}.weight" for part in ("self_attn.out_proj", "linear1", "linear2")]
        q, k, v, out, up, down = (stds[prefix + name] for name in names)
        kind = block.activation if hasattr(block.activation, "__name__") else type(block.activation)
        is_known = kind in (getattr(home, kind.__name__, 0) for home in (torch, nn, nn.functional))
        activation = kind.__name__.lower()
        expressible(is_known and activation in _ACTIVATIONS.values(), f"{activation=}")
        mlp = MLP(activation, scale=up * math.sqrt(d), gain=down * math.sqrt(hidden))
        layers += _block(Attention(scale=q * k * d, gain=v * out * d), mlp, bool(block.norm_first))
    centres = final is not None and all(block.norm_first for block in blocks)
    layers += [] if final is None else [Norm()]
    return ModuleKernel(layers, scale=d**-0.5, d_model=d, centres=centres, eps=eps)


def _twin(block: Any) -> Any:
    """What the constructor of this encoder layer makes, with no weights."""
    sizes = block.self_attn.embed_dim, block.self_attn.num_heads, block.linear1.out_features
    options = {"norm_first": block.norm_first, "batch_first": block.self_attn.batch_first}
    return type(block)(*sizes, 0.0, block.activation, block.norm1.eps, device="meta", **options)
