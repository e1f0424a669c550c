"""Group the training samples that give each other away, so that they are held out together.

Samples are related if they share tokens that are too rare to be shared by chance. Nearness is no
such sign: independent samples of low dimension are near each other too.
"""

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.special import gammaln

from rfkernels._base.checks import BoolArray, FloatArray, IntArray, RealArray
from rfkernels._base.parts import offsets_of, positions_of, row_parts
from rfkernels._base.samples import Contexts, PerToken, Samples, unpacked
from rfkernels._base.sequences import Sequences, with_rows
from rfkernels._base.tokens import Spelling, Tokens
from rfkernels._solvers.arrays import typical
from rfkernels._solvers.operator import MatrixOperator

# What more samples than this hold at one position is a template, which new samples will hold too.
_RARE_COUNT, _RARE_SHARE = 10, 0.04
_LEAST_OVERLAP = 0.2  # Of the rarity of the shorter sequence's tokens.
_PARTNERS = 8  # With which a sequence's overlap is measured.
# A sketch is a random projection of a whole sample, scaled so that its coordinates are near 1.
_SKETCH_SIZE, _NEIGHBOURS = 8, 32
_ROUNDING = 0.05  # The distance between the sketches of rounded copies. It covers bfloat16.
_GAP, _CHANCE_GAP = 30.0, 5.0  # Ratios of the distances to two consecutive neighbours.
_FOLDS = 5  # A chain through most of the samples is cut into at least this many groups.
_BASE = 0x9E3779B97F4A7C15  # Of the rolling hash. It is odd, and so has an inverse.


def related_groups(
    data: Samples | RealArray,
    weights: FloatArray,
    given: IntArray | None,
    classes: IntArray | None = None,
) -> IntArray:
    """A label for each sample, or row of a Gram matrix. No `given` group is split."""
    rows, labels = np.flatnonzero(weights), np.zeros(len(weights), dtype=np.int64)
    own = _numbered(rows if given is None else given[rows])
    if len(rows) < 3 or (given is not None and own.max() + 1 == len(rows)):
        found = own
    elif isinstance(data, np.ndarray):
        sizes = np.sqrt(np.abs(data.diagonal(), dtype=np.float64))[:, np.newaxis]
        probes = _normals(len(data)) * np.sign(weights)[:, np.newaxis] / np.where(sizes, sizes, 1)
        found = _rounded_copies(MatrixOperator(data).product(probes)[rows])
    else:
        contexts = unpacked(data if len(rows) == len(data) else data[rows])
        found = _of_sequences(contexts)[contexts.owners()]
        if not found.any() and contexts.places is not None:  # One sequence gives one group.
            found = positions_of(contexts.sequences.offsets)[contexts.places]
    if classes is not None and not isinstance(data, PerToken):
        found = _without_whole_classes(found, classes[rows])
    merged = _components(len(rows), _links(own), _links(found))
    labels[rows] = own if not merged.any() or (given is not None and _is_tied(merged)) else merged
    return labels


def _without_whole_classes(groups: IntArray, classes: IntArray) -> IntArray:
    """Dissolve each group that holds all of some class, which the others could never predict."""
    pair_classes, pair_groups = np.unique([classes, groups], axis=1)
    whole = pair_groups[np.bincount(pair_classes)[pair_classes] == 1]
    return np.where(np.isin(groups, whole), -1 - np.arange(len(groups)), groups)


def _of_sequences(contexts: Contexts) -> IntArray:
    """A label for each sequence. A *word* is a token's number among the distinct tokens."""
    sequences, n = contexts.sequences, len(contexts.sequences)
    if isinstance(sequences, Tokens):  # Only the symbols' identity counts.
        numbers = _numbered(Spelling.of(sequences).symbols)
        sequences = with_rows(sequences, _normals(numbers.max() + 1)[numbers])
    lengths, positions = sequences.lengths, positions_of(sequences.offsets)
    words, sketches = _words_and_sketches(sequences, positions)
    copies = _half_precision_copies(sequences)
    if words.max() + 1 == len(words):
        return _components(n, copies, _links(_rounded_copies(sketches)))

    equal, by_chance = _repeats(words, lengths)
    by_chance &= lengths > 1  # A lone token is a row of a table, and no word of a vocabulary.
    firsts = np.unique(equal, return_index=True)[1]
    links = _links(_rounded_copies(sketches[firsts])[equal])
    copies = np.hstack([copies, links[:, _is_rare(equal, n) & ~by_chance]])

    n_queries = np.minimum(lengths - 1, 1) if contexts.n_queries is None else contexts.n_queries
    is_key = positions >= np.repeat(n_queries, lengths)
    keys, by_chance = _repeats(words[is_key], lengths - n_queries)
    # Keys that the user has set apart are no template, even if a whole fold holds them.
    is_rare = _is_rare(keys, n if contexts.n_queries is None else _FOLDS * n)
    same_keys = _links(keys)[:, is_rare & ~by_chance]

    is_first = np.isin(np.arange(n), firsts)
    distinct = words[np.repeat(is_first, lengths)], lengths[is_first]
    overlaps = np.sort(firsts)[_overlaps(*distinct, _is_lattice(sequences.tokens))]
    sizes = np.bincount(contexts.owners())
    return _joined(_components(n, copies), np.hstack([same_keys, overlaps]), sizes)


def _joined(labels: IntArray, links: IntArray, sizes: IntArray) -> IntArray:
    """Join the groups of linked sequences, each of which holds `sizes` samples."""
    if not _is_tied(joined := _components(len(labels), _links(labels), links), sizes):
        return joined
    # The windows of one long series form a chain, which can only be held out in blocks.
    blocks, totals = DisjointSet(range(len(labels))), np.bincount(labels, sizes)
    for first, second in labels[links].T.tolist():
        total = totals[blocks[first]] + totals[blocks[second]]
        if total <= sizes.sum() / _FOLDS and blocks.merge(first, second):
            totals[blocks[first]] = total
    return _numbered(np.array([blocks[label] for label in labels.tolist()]))


def _words_and_sketches(sequences: Sequences, positions: IntArray) -> tuple[IntArray, FloatArray]:
    tokens, longest = sequences.tokens, sequences[int(sequences.lengths.argmax())]
    parts = row_parts(*tokens.shape)
    # A code of position would hide that two windows hold the same token.
    is_content = np.any([(tokens[p] != longest[positions[p]]).any(axis=0) for p in parts], axis=0)
    hashes = np.concatenate([_hashes(tokens[part] * is_content) for part in parts])
    ranges = np.where(is_content, np.maximum(np.ptp(tokens, axis=0), 1e-300), np.inf)
    projections = tokens @ (_normals(len(ranges)) / ranges[:, np.newaxis])
    projections *= _normals(len(longest))[positions]
    return _numbered(hashes), np.add.reduceat(projections, sequences.offsets[:-1])


def _rounded_copies(sketches: FloatArray) -> IntArray:
    """Group equal rows, and those that are far nearer to each other than to any further row."""
    centred = sketches - np.median(sketches, axis=0)
    usual = typical(np.abs(centred).mean(axis=1), np.ones(len(centred)))
    scaled = (np.clip(centred, -1e30 * usual, 1e30 * usual) / usual).astype(np.float32)
    points, labels = np.unique(scaled, axis=0, return_inverse=True)
    tree = KDTree(points)
    suspects = np.flatnonzero(tree.query(points, [2], distance_upper_bound=_ROUNDING)[0] < np.inf)
    distances, neighbours = tree.query(points[suspects], range(2, _NEIGHBOURS + 2))
    with np.errstate(invalid="ignore"):
        gaps = np.where(distances[:, :-1] < _ROUNDING, distances[:, 1:] / distances[:, :-1], 0)
    is_copy = np.logical_or.accumulate(gaps[:, ::-1] > _GAP, axis=1)[:, ::-1]
    # Along a curve, chance leaves some wide gaps too, but many more narrow ones.
    is_copy &= 2 * is_copy[:, 0].sum() > (gaps > _CHANCE_GAP).any(axis=1).sum()
    links = np.stack([suspects[is_copy.nonzero()[0]], neighbours[:, :-1][is_copy]])
    return _components(len(points), links)[labels.ravel()]


def _half_precision_copies(sequences: Sequences) -> IntArray:
    """Link sequences to their float16 copies, which are not near if the tokens' mean is large."""
    leading = sequences.tokens[sequences.offsets[:-1]]
    with np.errstate(over="ignore"):
        is_half = (leading.astype(np.float16) == leading).all(axis=1)
        if is_half.all() or not is_half.any():
            return np.empty((2, 0), np.int64)
        words = _numbered(_hashes(sequences.tokens.astype(np.float16).astype(np.float64)))
    equal, is_fair = _repeats(words, sequences.lengths)
    is_mixed = np.isin(equal, np.intersect1d(equal[is_half], equal[~is_half]))
    return _links(equal)[:, is_mixed & ~is_fair]


def _is_rare(labels: IntArray, n: int) -> BoolArray:
    return np.bincount(labels)[labels] <= max(_RARE_COUNT, _RARE_SHARE * n)


def _repeats(words: IntArray, lengths: IntArray) -> tuple[IntArray, BoolArray]:
    """Number the distinct sequences, and find those that repeat only as independent draws would.

    New sequences will repeat those too, so their repeats are a fair test of a model.
    """
    n, offsets = len(lengths), offsets_of(lengths)
    equal = _numbered(_run_hashes(words, offsets[:-1], offsets[1:]))
    # The chance of a sequence: that of its length, times those of its words at their positions.
    positions, sizes = positions_of(offsets), np.repeat(lengths, lengths)
    alike = np.bincount(lengths)
    placed = _numbered(_numbered(sizes * len(alike) + positions) * (words.max() + 1) + words)
    shares = (np.bincount(placed)[placed] - 1) / alike[sizes]
    chances = np.multiply.reduceat(shares, offsets[:-1]) * alike[lengths] / n
    may_repeat = chances * n**2 > 1
    counts, expected = np.bincount(equal[may_repeat]), n * chances[may_repeat].sum() / 2
    return equal, may_repeat & (counts @ (counts - 1) / 2 <= 1.5 * expected + 3 * expected**0.5)


def _is_lattice(tokens: FloatArray) -> bool:
    """Whether the values are evenly spaced, so that sequences share them by merely being near."""
    gaps = (np.diff(np.unique(column)) for column in tokens.T)
    return all(
        len(each) < 2 or np.isclose(each[1:], each[:-1], 1e-3, 0).mean() > 0.25 for each in gaps
    )


def _overlaps(words: IntArray, lengths: IntArray, is_lattice: bool) -> IntArray:
    """The pairs of sequences that share rare tokens or runs, as columns. The closest come first."""
    n, owners = len(lengths), np.repeat(np.arange(len(lengths)), lengths)
    places = positions_of(offsets_of(lengths))
    pairs, shares = _sharing(words, owners, places, np.inf if is_lattice else 2 * np.log(n))
    # Where no token is rare, a run is once it is long enough. A token's surprisal is taken among
    # the sequences that hold it, since a series tends to stay near its level, or right at it.
    held, holders = np.divmod(np.unique(words * n + owners), n)
    odds = np.bincount(held, lengths[holders])[words] / np.bincount(words)[words]
    odds[2:][(words[2:] == words[1:-1]) & (words[2:] == words[:-2])] = 1
    surprisals = offsets_of(np.ceil(1000 * np.log(odds)))  # Whole numbers add up exactly.
    stops = surprisals.searchsorted(surprisals[:-1] + 1 + int(1000 * np.log(n * len(words))))
    if len(starts := np.flatnonzero(stops <= np.cumsum(lengths)[owners])):
        runs = _run_hashes(words, starts, stops[starts])
        more = _sharing(runs, owners[starts], places[starts], -np.inf)
        pairs, shares = np.hstack([pairs, more[0]]), np.append(shares, more[1])
    return pairs[:, np.argsort(-shares)]


def _sharing(
    runs: RealArray, owners: IntArray, places: IntArray, least_surprisal: float
) -> tuple[IntArray, FloatArray]:
    """The pairs of owners that have enough rare runs in common, and how much they overlap."""
    runs, n = _numbered(runs), int(owners[-1]) + 1
    # Many windows hold one token, but each at another place.
    rare = _is_rare(_numbered(places * len(runs) + runs), n)
    holds = sparse.csc_array((rare * 1.0, (owners, runs))).sign()
    holds.eliminate_zeros()
    counts, holders = np.diff(holds.indptr), holds.indices
    # Each owner is compared with the next holder of each of its rarest shared runs.
    held = np.repeat(np.arange(len(counts)), counts)
    following = holders[holds.indptr[held] + (positions_of(holds.indptr) + 1) % counts[held]]
    order = np.flatnonzero(counts[held] > 1)
    order = order[np.lexsort((counts[held[order]], holders[order]))]
    order = order[positions_of(offsets_of(np.bincount(holders[order]))) < _PARTNERS]
    pairs = np.unique([holders[order], following[order]], axis=1).astype(np.int64)

    holds, rarities = holds.tocsr(), np.log(n / np.maximum(counts, 1))
    values = np.column_stack([np.ones(len(counts)), rarities])
    common = np.empty((pairs.shape[1], 2))
    for part in row_parts(len(common), len(runs) // n):
        common[part] = holds[pairs[0, part]].multiply(holds[pairs[1, part]]) @ values
    (count, rarity), (most, most_rarity) = common.T, (holds @ values)[pairs].min(axis=0).T
    # Of many runs, some are shared by chance.
    log_choices = gammaln(most + 1) - gammaln(count + 1) - gammaln(most - count + 1)
    related = (rarity - log_choices > least_surprisal) & (rarity > _LEAST_OVERLAP * most_rarity)
    return pairs[:, related], rarity[related] / most_rarity[related]


def _hashes(tokens: FloatArray) -> RealArray:
    bits = (tokens + 0.0).view(np.uint64)  # Adding 0 turns -0.0 into 0.0.
    factors = np.random.default_rng(0).integers(2**64, size=bits.shape[1], dtype=np.uint64) | 1
    return np.asarray((bits ^ bits >> 32) @ factors)


def _run_hashes(words: IntArray, starts: IntArray, stops: IntArray) -> RealArray:
    """A polynomial hash of each words[start:stop], modulo 2⁶⁴."""
    powers, inverses = (
        np.full(len(words), pow(_BASE, sign, 2**64), np.uint64).cumprod() for sign in (1, -1)
    )
    sums = np.cumsum(np.insert((words + 1).astype(np.uint64) * powers, 0, 0))
    return np.asarray((sums[stops] - sums[starts]) * inverses[starts])


def _normals(n: int) -> FloatArray:
    return np.random.default_rng(n).normal(size=(n, _SKETCH_SIZE))


def _numbered(values: RealArray) -> IntArray:
    return np.unique(values, return_inverse=True)[1]


def _is_tied(labels: IntArray, sizes: IntArray | None = None) -> bool:
    """Whether one group holds most of the samples."""
    totals = np.bincount(labels, sizes)
    return bool(2 * totals.max() > totals.sum())


def _links(labels: IntArray) -> IntArray:
    """Pairs, as columns, that link each sample to the first of its label."""
    _, firsts, numbers = np.unique(labels, return_index=True, return_inverse=True)
    return np.stack([np.arange(len(labels)), firsts[numbers]])


def _components(n: int, *links: IntArray) -> IntArray:
    rows, columns = np.hstack(links)
    graph = sparse.csr_matrix((np.ones(len(rows)), (rows, columns)), shape=(n, n))
    return np.asarray(connected_components(graph, directed=False)[1], dtype=np.int64)
