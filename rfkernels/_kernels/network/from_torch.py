"""`from_torch`: the layers and scales of a PyTorch transformer at initialisation."""

import copy
import itertools
import math
import re
from dataclasses import KW_ONLY
from importlib import import_module
from typing import Any

import numpy as np

from rfkernels._base.checks import (
    BoolArray,
    FloatArray,
    bad_input,
    check_count,
    check_flag,
    check_integer,
)
from rfkernels._base.messages import sample_name
from rfkernels._base.parts import owners_of
from rfkernels._base.samples import Samples, sequences_of, with_tokens
from rfkernels._base.tokens import Spelling, form_of
from rfkernels._gram.batch import Batch
from rfkernels._kernels.base import Request, Traits
from rfkernels._kernels.network.attention import Attention
from rfkernels._kernels.network.kernel import NetworkKernel
from rfkernels._kernels.network.layer import NetworkLayer, Norm
from rfkernels._kernels.network.mlp import MLP
from rfkernels._kernels.parameters import non_negative, parameter
from rfkernels.exceptions import UnsupportedError

_CHANCE = 7.0  # Standard errors, beyond which a statistic is no accident.
_LARGEST_EPS = 0.03  # Of the variance that a norm sees.
_CORNER = 256  # Rows and columns of a matrix that are tested for independence.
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
_HARMLESS = "^_|^p$|dropout|training|inplace|checkpointing|affine"  # Of a module's attributes.


def _check_id(value: object, name: str) -> int | None:
    return None if value is None else check_integer(value, name, minimum=0)


class TorchKernel(NetworkKernel):
    """A `NetworkKernel` that reads its input as the module does. `from_torch` builds it.

    Parameters
    ----------
    d_model : int, optional
        The dimension of a module's input vectors. Without it the input is token ids.
    padding : int, optional
        The id whose embedding is zero.
    centres : bool
        Whether the module's output ignores the mean of a vector's coordinates.
    eps : float
        That of the module's norms.
    """

    _: KW_ONLY
    d_model: int | None = parameter(default=None, check=check_count)
    padding: int | None = parameter(default=None, check=_check_id)
    centres: bool = parameter(default=False, check=check_flag)
    eps: float = parameter(default=0.0, check=non_negative)

    @property
    def traits(self) -> Traits:
        return super().traits

    def prepare(self, samples: Samples, request: Request) -> Batch:
        own, given, name = self._checked(), sequences_of(samples), request.name

        def refuse(is_bad: BoolArray, fault: str) -> None:
            if is_bad.any():
                i = int(owners_of(given.offsets, np.flatnonzero(is_bad))[0])
                raise bad_input(sample_name(i, name, "Sequence"), fault, i)

        if not len(given):
            return super().prepare(samples, request)
        if own.d_model is None:
            if (form := form_of(given)) != "one-hot Tokens":
                raise bad_input(name, f"holds {form}, but a language model takes rk.Tokens(ids).")
            refuse(
                Spelling.of(given).symbols == own.padding,
                f"has the model's padding id {own.padding}, whose embedding is zero. Use "
                "Tokens.from_padded(ids, mask), or a config with pad_token_id=None.",
            )
            return super().prepare(samples, request)

        if form_of(given).startswith("one-hot") or given.shape[2] != own.d_model:
            raise bad_input(name, f"must hold the module's input: vectors with d={own.d_model}.")
        tokens = np.asarray(given.tokens, np.float64)
        means, variances = tokens.mean(axis=1), tokens.var(axis=1)
        refuse(
            variances * _LARGEST_EPS < own.eps,
            f"has a token whose variance is below {own.eps / _LARGEST_EPS:.2g}, where LayerNorm's "
            "eps counts. Scale the input up, lower layer_norm_eps, or leave padding out.",
        )
        refuse(
            (means**2 * own.d_model > _CHANCE**2 * variances) & (not own.centres),
            "has a token whose coordinates have a mean far from 0, which this module removes on "
            "some paths only. Give both the module and the kernel X - X.mean(-1, keepdims=True).",
        )
        return super().prepare(with_tokens(samples, tokens - means[:, np.newaxis]), request)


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
        _require(
            _is(config, "transformers", "GPT2Config", "BertConfig", "LlamaConfig"),
            f"{type(source).__name__}. It takes nn.TransformerEncoder and its layer, and Hugging "
            "Face's GPT-2, BERT and Llama, but no subclass or wrapper, which may compute otherwise",
        )
        kernel = _of_config(config)
        if is_model:
            _check_untrained(source.base_model, config)
    kernel.set_params(pooling=pooling)._checked()
    return kernel


def _is(value: object, package: str, *names: str) -> bool:
    """Whether it is of one of these very classes. This imports nothing."""
    return type(value).__module__.startswith(f"{package}.") and type(value).__name__ in names


def _require(condition: object, what: str, remedy: str = "") -> None:
    if not condition:
        message = f"from_torch cannot express {what}. {remedy}".strip()
        raise UnsupportedError(message, argument="module_or_config")


def _block(attention: Attention, mlp: MLP, pre_norm: bool) -> list[NetworkLayer]:
    attention.norm = mlp.norm = pre_norm
    return [attention, mlp] if pre_norm else [attention, Norm(), mlp, Norm()]


def _of_config(config: Any) -> TorchKernel:
    kind, std, depth = config.model_type, config.initializer_range, config.num_hidden_layers
    width, heads = config.hidden_size, config.num_attention_heads
    causal = config.is_decoder if kind == "bert" else getattr(config, "is_causal", True)
    plain = {"add_cross_attention": False, "position_embedding_type": "absolute"}
    for field, value in (plain | {"sliding_window": None, "is_causal": bool(causal)}).items():
        found = getattr(config, field, value)
        _require(found == value, f"{field}={found!r} in a {type(config).__name__}")
    _require(std > 0 and depth > 0, f"initializer_range={std} with {depth} layers")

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
        _require(is_fixed, f"rope_type={rope!r}, whose angles may depend on the length")
        turns = import_module(_LLAMA).LlamaRotaryEmbedding(config)
        rotary = np.array(turns.inv_freq.tolist())
        _require(2 * len(rotary) == head_dim, "a partial_rotary_factor, or an odd head_dim")
        sharpness *= turns.attention_scaling**2
    _require(isinstance(activation, str) and activation in _ACTIVATIONS, f"{activation=}")

    # A token enters as a sum of this many embeddings, so the first norm's eps is a known factor.
    variance = {"llama": 1, "gpt2": 2, "bert": 3}[kind] * std**2
    _require(eps <= _LARGEST_EPS * variance, f"{eps=:g} beside embeddings of {variance=:.2g}")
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
    return TorchKernel(
        layers if kind == "bert" else [*layers, Norm()],
        scale=std,
        offset=float(kind == "bert"),  # The embedding of token type 0.
        positions=None if kind == "llama" else config.max_position_embeddings,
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
    _check_parts(model, fresh, remedy)
    if model.device.type == "meta":  # It has no weights yet.
        return
    if config.model_type == "llama":
        held = model.rotary_emb.inv_freq.cpu().float()
        is_same = type(model.rotary_emb)(config).inv_freq.allclose(held, rtol=0.01, atol=1e-7)
        _require(is_same, "a changed rotary_emb.inv_freq", remedy)
    for name, (std, count) in _deviations(model, remedy).items():
        expected = _std_of(name, config)
        is_close = abs(std / expected - 1) <= 0.01 + _CHANCE / math.sqrt(2 * count)
        _require(is_close, f"{name} of size {std:.3g}, as it starts at {expected:.3g}", remedy)


def _of_encoder(module: Any) -> TorchKernel:
    torch = import_module("torch")
    nn, blocks = torch.nn, getattr(module, "layers", [module])
    final, layers = getattr(module, "norm", None), list[NetworkLayer]()
    _require(len(blocks), "an encoder with no layers")
    _require(not any(each.is_meta for each in module.parameters()), "weights on the meta device")
    for block in blocks:
        _require(type(block) is nn.TransformerEncoderLayer, f"a layer of {type(block).__name__}")
        for part in (block.self_attn, block.linear1, block.norm1):  # `_twin` reads their sizes.
            is_plain = type(part) in (nn.MultiheadAttention, nn.Linear, nn.LayerNorm)
            _require(is_plain, f"a {type(part).__name__} in an encoder's layer")
    d, twins = blocks[0].self_attn.embed_dim, [*map(_twin, blocks)]
    fresh = twins[0]  # Or for an encoder, a container with the same parts.
    if hasattr(module, "layers"):
        fresh = nn.ModuleDict({"layers": nn.ModuleList(twins)})
        if final is not None:
            fresh["norm"] = nn.LayerNorm(d, getattr(final, "eps", 0), device="meta")
    _check_parts(module, fresh)
    eps = max(part.eps for part in module.modules() if type(part) is nn.LayerNorm)
    _require(eps <= _LARGEST_EPS, f"a LayerNorm with {eps=:g}")

    stds = {name: std for name, (std, _) in _deviations(module, _REDRAW).items()}
    for i, block in enumerate(blocks):
        prefix, hidden = "" if block is module else f"layers.{i}.", block.linear1.out_features
        names = [f"self_attn.in_proj_weight[{part}]" for part in "qkv"]
        names += [f"{part}.weight" for part in ("self_attn.out_proj", "linear1", "linear2")]
        q, k, v, out, up, down = (stds[prefix + name] for name in names)
        kind = block.activation if hasattr(block.activation, "__name__") else type(block.activation)
        is_known = kind in (getattr(home, kind.__name__, 0) for home in (torch, nn, nn.functional))
        activation = kind.__name__.lower()
        _require(is_known and activation in _ACTIVATIONS.values(), f"{activation=}")
        mlp = MLP(activation, scale=up * math.sqrt(d), gain=down * math.sqrt(hidden))
        layers += _block(Attention(scale=q * k * d, gain=v * out * d), mlp, bool(block.norm_first))
    centres = final is not None and all(block.norm_first for block in blocks)
    layers += [] if final is None else [Norm()]
    return TorchKernel(layers, scale=d**-0.5, d_model=d, centres=centres, eps=eps)


def _twin(block: Any) -> Any:
    """What the constructor of this encoder layer makes, with no weights."""
    sizes = block.self_attn.embed_dim, block.self_attn.num_heads, block.linear1.out_features
    options = {"norm_first": block.norm_first, "batch_first": block.self_attn.batch_first}
    return type(block)(*sizes, 0.0, block.activation, block.norm1.eps, device="meta", **options)


def _check_parts(model: Any, fresh: Any, remedy: str = "") -> None:
    """Refuse parts, settings and hooks that a newly built model does not have."""
    found, built = (dict(each.named_modules(remove_duplicate=False)) for each in (model, fresh))
    for name in sorted(found.keys() | built.keys()):
        _require(name in found, f"a model without {name}", remedy)
        part, twin, where = found[name], built.get(name), name or "the model"
        is_same = type(part) is type(twin) or (not name and type(twin).__name__ == "ModuleDict")
        _require(is_same, f"a {type(part).__name__} as {where}", remedy)
        for key, value in vars(twin).items():
            if isinstance(value, int | float | tuple | None) and not re.search(_HARMLESS, key):
                _require(getattr(part, key, None) == value, f"a changed {key} in {where}", remedy)
        hooks = [*part._forward_hooks.values(), *part._forward_pre_hooks.values()]
        is_hooked = not all(str(hook.__module__).startswith("transformers.") for hook in hooks)
        _require(not is_hooked and "forward" not in vars(part), f"a hook on {where}", "Remove it.")


def _deviations(model: Any, remedy: str) -> dict[str, tuple[float, int]]:
    """The standard deviation and size of each matrix, all checked to look newly drawn."""
    found, heads = dict[str, tuple[float, int]](), dict[str, FloatArray]()
    for name, weight in model.named_parameters(remove_duplicate=False):
        weight, owner = weight.detach().float(), model.get_submodule(name.rpartition(".")[0])
        _require(weight.dim() <= 2, f"{name}, an extra key or value")
        if name.endswith(("linear1.bias", "linear2.bias")):  # Drawn like one more column.
            limit = owner.weight.detach().float().square().mean() * (4 + owner.in_features / 100)
            _require(weight.square().mean() <= limit, f"{name}, which is too large", remedy)
        elif weight.dim() == 1:
            start = float(name.endswith("weight"))
            _require((weight == start).all(), f"{name}, which has moved from {start:g}", remedy)
        else:
            if (padding := getattr(owner, "padding_idx", None)) is not None:
                weight = weight[np.arange(len(weight)) != padding]
            labels = [f"{name}[{x}]" for x in "qkv"] if "in_proj" in name else [name]
            for label, matrix in zip(labels, weight.chunk(len(labels)), strict=True):
                squares = [matrix.norm(dim=axis).cpu().double().numpy() ** 2 for axis in (0, 1)]
                found[label] = (std := math.sqrt(squares[0].sum() / matrix.numel())), matrix.numel()
                if std != 0:
                    corner = matrix[:_CORNER, :_CORNER].cpu().double().numpy() / std
                    is_drawn = _looks_drawn(corner, [each / std**2 for each in squares])
                    _require(is_drawn, f"{label}, whose entries are no independent draws", remedy)
                    heads[label] = corner.ravel()[:1024]
    for (a, x), (b, y) in itertools.combinations(heads.items(), 2):
        if len(x) == len(y) > 8:
            is_copy = abs(x @ y) > min(_CHANCE / len(x) ** 0.5, 0.9999) * (x @ x * (y @ y)) ** 0.5
            _require(not is_copy, f"{b}, which is a copy of {a} and so not independent", remedy)
    return found


def _looks_drawn(corner: FloatArray, squares: list[FloatArray]) -> bool:
    """Test the mean, the spread of singular values, and the squared norms of columns and rows."""
    (rows, columns), gram = corner.shape, corner @ corner.T
    overlaps = (np.sum(gram**2) - np.sum(gram.diagonal() ** 2)) / columns
    spread = (overlaps + 1) / (rows * (rows - 1) + 1) / np.mean(corner**2) ** 2
    are_even = (
        np.abs(np.cbrt(each / len(other)) - 1).max() < (_CHANCE + 1) * math.sqrt(2 / 9 / len(other))
        for each, other in itertools.permutations(squares)  # Cube roots of these are about normal.
    )
    is_centred = abs(corner.mean()) * math.sqrt(corner.size) < _CHANCE
    return bool(is_centred and abs(spread - 1) < 4 * _CHANCE / min(rows, columns) and all(are_even))
