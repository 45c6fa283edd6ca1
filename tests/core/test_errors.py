"""Bad shapes and arguments give typed errors that name their cause."""

import operator
import types

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from pyllm import _graph as ops
from pyllm._graph import OUTPUTS, TOKENS, Backend, Graph, Weight
from pyllm._runtime import Cache, Plan, Sequence
from pyllm.errors import ArgumentError, ContextFullError, UnsupportedError
from tests.core.harness import INSTRUCTION_SETS, Program, get_backend
from tests.core.matrices import random_matrix


@pytest.fixture
def given():
    graph = Graph()
    return types.SimpleNamespace(
        graph=graph,
        x=graph.input((TOKENS, 6)),
        heads=graph.input((TOKENS, 4, 6)),
        scalars=graph.input((TOKENS,)),
        huge=graph.input((TOKENS, 1, 2**28)),
        table=graph.constant(np.ones((2, 6))),
        ids=graph.input((TOKENS, 2), integer=True),
        kept=graph.input((OUTPUTS, 6)),
    )


def attention(queries, keys, values=None, scale=1.0, window=0):
    return ops.attention(queries, keys, keys if values is None else values, scale=scale, window=window)


def attend(given, **options):
    """To another graph's memory, so that this one gains no layer."""
    return ops.attend(given.heads, source_memory(), scale=1.0, **options)


def source_memory(size=6, **options):
    return ops.remember(Graph().input((TOKENS, 2, size)), value_size=1, **options)


def ssm_scan(given, **changes):
    usual = {"x": given.x, "step": given.x, "rates": np.ones((2, 6)), "write": given.x[:, :2], "read": given.x[:, :2]}
    return ops.ssm_scan(**usual | changes)


def linear_attention(given, **changes):
    return ops.linear_attention(**dict.fromkeys(["queries", "keys", "values", "decay"], given.heads) | changes)


def plan(given, output, max_tokens=4, observed=()):
    return Plan(given.graph, get_backend("reference"), [output], max_tokens, observed)


GRAPH_ERRORS = [
    ("input: an axis cannot have size 0", lambda given: given.graph.input((TOKENS, 0))),
    ("input: a shape has at most", lambda given: given.graph.input((TOKENS, 1, 1, 1, 1, 1))),
    ("input: the shape has more than", lambda given: given.graph.input((TOKENS, 2**32, 2**32))),
    (r"add: F32 \[tokens, 6\] and F32 \[tokens, 5\] do not broadcast", lambda given: given.x + given.x[:, :5]),
    ("subtract: .* do not broadcast", lambda given: given.x - given.kept),
    ("multiply: .* do not broadcast", lambda given: given.x * given.heads),
    ("multiply: .* do not broadcast", lambda given: given.x * np.ones((1, 6))),
    ("divide: needs F32", lambda given: given.ids / 2),
    ("add: the inputs must be tensors of one graph", lambda given: given.x + Graph().input((TOKENS, 6))),
    ("expected a tensor", lambda given: given.x + None),
    ("expected a tensor", lambda given: given.x + "text"),
    *(
        (f"{op}: needs F32", lambda given, op=op: getattr(ops, op)(given.ids))
        for op in ("exp", "log", "floor", "sigmoid", "softplus", "tanh", "relu", "silu", "gelu", "gelu_erf", "softmax")
    ),
    ("minimum: needs F32", lambda given: ops.minimum(given.ids, 0)),
    ("maximum: .* do not broadcast", lambda given: ops.maximum(given.x, given.heads)),
    ("to_float: needs I32", lambda given: ops.to_float(given.x)),
    (r"group_norm: needs F32 \[tokens, groups, size\]", lambda given: ops.group_norm(given.x, 0)),
    ("group_norm: epsilon", lambda given: ops.group_norm(given.heads, -1)),
    ("softmax: .* no fixed axis", lambda given: ops.softmax(given.scalars)),
    ("rms_norm: epsilon", lambda given: ops.rms_norm(given.x, -1)),
    ("layer_norm: epsilon", lambda given: ops.layer_norm(given.x, np.nan)),
    ("sum: axis 0 is symbolic", lambda given: given.x.sum(0)),
    ("sum: axis -2", lambda given: given.x.sum(-2)),
    ("swap_axes: axis 3", lambda given: given.heads.swap_axes(1, 3)),
    ("reshape: .* does not fit", lambda given: given.x.reshape(TOKENS, 4, -1)),
    ("reshape: an axis cannot have size -1", lambda given: given.x.reshape(TOKENS, -1, -1)),
    ("reshape: .* must keep the symbolic axis", lambda given: given.x.reshape(-1, 6)),
    ("broadcast: .* does not stretch", lambda given: given.x.broadcast_to(TOKENS, 12)),
    ("index: the symbolic axis", lambda given: given.x[0]),
    ("index: the symbolic axis", lambda given: given.x[1:]),
    ("index: too many", lambda given: given.x[:, 0, 0]),
    ("index: .*one ellipsis", lambda given: given.heads[..., 0, ...]),
    ("slice: ", lambda given: given.x[:, 6]),
    ("slice: ", lambda given: given.x[:, -7]),
    ("slice: ", lambda given: given.x[:, 3:3]),
    ("slice: ", lambda given: given.x[:, ::-1]),
    ("concat: cannot join", lambda given: ops.concat(given.x, given.ids, 1)),
    ("concat: cannot join", lambda given: ops.concat(given.heads, given.heads[:, :2], 2)),
    ("copy: needs F32 or I32", lambda given: ops.copy(given.graph.constant(Weight(Type.F16, [2])))),
    ("gather: .* cannot be ids", lambda given: ops.gather(np.ones((3, 2)), given.x)),
    ("select_outputs: needs a row for each token", lambda given: ops.select_outputs(given.kept)),
    ("rope_table: the frequencies", lambda given: ops.rope_table(given.x)),
    ("rope: a table", lambda given: ops.rope(given.heads, given.heads[:, :2, :4], interleaved=False)),
    ("rope: needs", lambda given: ops.rope(given.x, given.heads[:, :2, :3], interleaved=False)),
    ("attention: queries", lambda given: attention(given.heads, given.heads[:, :3])),
    ("attention: queries", lambda given: attention(given.heads, given.heads[..., :5])),
    ("attention: keys and values", lambda given: attention(given.heads, given.heads, given.heads[:, :2])),
    ("attention: the scale", lambda given: attention(given.heads, given.heads, scale=np.inf)),
    ("attention: the window", lambda given: attention(given.heads, given.heads, window=-1)),
    ("attention: the block cannot be -1", lambda given: ops.remember(given.heads, given.heads, block=-1)),
    ("attention: needs either values", lambda given: ops.remember(given.heads)),
    ("attention: needs either values", lambda given: ops.remember(given.heads, value_size=7)),
    ("attention: needs either values", lambda given: ops.remember(given.heads, given.heads, value_size=6)),
    ("attention: the keys and values are too large", lambda given: ops.remember(*[given.huge.swap_axes(1, 2)] * 2)),
    ("attention: .* is not remembered", lambda given: ops.attend(given.heads, given.heads, scale=1)),
    ("attention: the inputs must be tensors of one graph", lambda given: attention(source_memory(), given.heads)),
    *(
        ("attention: the softcap", lambda given, softcap=softcap: attend(given, softcap=softcap))
        for softcap in (-1, 1e-40, np.inf, np.nan)
    ),
    ("attention: sinks of", lambda given: attend(given, sinks=np.ones(2))),
    ("attention: sinks of", lambda given: attend(given, sinks=given.x[:, :4])),
    *(
        ("attention: the bias must be", lambda given, shape=shape: attend(given, bias=np.ones(shape)))
        for shape in [(4,), (2, 3), (4, 1), (4, 4)]
    ),
    ("attention: another graph's keys", lambda given: ops.attend(given.heads, source_memory(window=9), scale=1)),
    (
        "attention: another graph's keys",
        lambda given: ops.attend(given.heads, source_memory(block=ops.WHOLE_SEQUENCE), scale=1),
    ),
    (
        "attention: a graph can attend to only one other",
        lambda given: (
            attend(given),
            ops.attend(given.huge[..., :17].broadcast_to(TOKENS, 2, 17), source_memory(17), scale=1),
        ),
    ),
    ("neighbours: needs F32", lambda given: ops.neighbours(given.ids, 1)),
    ("neighbours: needs F32", lambda given: ops.neighbours(given.kept, 1)),
    ("neighbours: .* room for one more axis", lambda given: ops.neighbours(given.heads[:, None, None], 1)),
    ("neighbours: cannot take -1 rows before", lambda given: ops.neighbours(given.x, -1)),
    ("neighbours: .* and -1 after", lambda given: ops.neighbours(given.x, 1, -1)),
    ("neighbours: the shape has more than", lambda given: ops.neighbours(given.x, 2**31 - 1, 2**31 - 1)),
    ("ssm_scan: the rates must be", lambda given: ssm_scan(given, rates=given.heads)),
    ("ssm_scan: input 0", lambda given: ssm_scan(given, x=given.kept)),
    ("ssm_scan: input 0", lambda given: ssm_scan(given, x=given.table, rates=given.table)),
    ("ssm_scan: input 1", lambda given: ssm_scan(given, step=given.x[:, :2])),
    ("ssm_scan: input 3", lambda given: ssm_scan(given, write=given.x)),
    ("ssm_scan: input 4", lambda given: ssm_scan(given, read=given.ids)),
    ("linear_attention: queries and keys", lambda given: linear_attention(given, keys=given.heads[:, :2])),
    ("linear_attention: queries and keys", lambda given: linear_attention(given, queries=given.heads[..., :2])),
    ("linear_attention: values of", lambda given: linear_attention(given, values=given.heads[:, :2])),
    ("linear_attention: the decay", lambda given: linear_attention(given, decay=given.heads[..., :2])),
    ("linear_attention: the decay", lambda given: linear_attention(given, decay=given.heads[:, :1])),
    ("linear_attention: the rate", lambda given: linear_attention(given, rate=given.x)),
    ("the recurrent state is too large", lambda given: ops.linear_attention(*[given.huge] * 4)),
    ("matmul: a weight of .* does not fit", lambda given: ops.matmul(np.ones((3, 5, 6)), given.heads)),
    ("matmul: a weight of .* does not fit", lambda given: ops.matmul(np.ones((6, 5, 6)), given.x)),
    ("matmul: a weight of .* does not fit", lambda given: ops.matmul(np.ones((4, 5, 7)), given.heads)),
    ("matmul: a weight of .* does not fit", lambda given: ops.matmul(np.ones((6, 5)), given.x)),
    ("matmul: the first input must be a weight", lambda given: ops.matmul(given.heads, given.x)),
    ("moe_route: cannot use 7 of 6", lambda given: ops.moe_route(given.x, 7)),
    ("moe_route: cannot use 0 of 6", lambda given: ops.moe_route(given.x, 0)),
    ("moe_route: a bias of", lambda given: ops.moe_route(given.x, 1, bias=np.ones(5))),
    ("moe_route: a bias of", lambda given: ops.moe_route(given.x, 1, bias=given.x)),
    ("moe_route: cannot use 1 of 4 groups", lambda given: ops.moe_route(given.x, 1, groups=4, group_terms=1)),
    ("moe_route: cannot use 1 of -2 groups", lambda given: ops.moe_route(given.x, 1, groups=-2)),
    ("moe_route: cannot use 2 of 1 groups", lambda given: ops.moe_route(given.x, 1, groups_used=2)),
    ("moe_route: cannot use 3 of 2 groups", lambda given: ops.moe_route(given.x, 1, groups=2, groups_used=3)),
    ("moe_route: cannot use 0 of 2 groups", lambda given: ops.moe_route(given.x, 1, groups=2, groups_used=0)),
    ("moe_route: .* its best 4", lambda given: ops.moe_route(given.x, 1, groups=2, group_terms=4)),
    ("moe_route: .* its best 0", lambda given: ops.moe_route(given.x, 1, groups=2, group_terms=0)),
    ("moe_route: cannot use 4 of 3 experts", lambda given: ops.moe_route(given.x, 4, groups=2)),
    ("expert_matmul: choices", lambda given: ops.expert_matmul(np.ones((2, 3, 6)), given.heads, given.ids)),
    ("expert_matmul: choices", lambda given: ops.expert_matmul(np.ones((2, 3, 6)), given.kept, given.ids)),
    ("named: two tensors", lambda given: given.x.named("twice").named("twice")),
    ("a tensor has no values", lambda given: bool(given.x)),
    ("weight: 33 columns", lambda given: Weight(Type.Q8_0, [2, 33])),
    ("weight: .* takes 8 bytes, not 7", lambda given: Weight(Type.F32, [2]).borrow(np.zeros(7, np.uint8))),
    ("plan: a weight .* has no data", lambda given: plan(given, given.x + Weight(Type.F32, [6]))),
    ("plan: a tensor belongs to another graph", lambda given: plan(given, Graph().input((TOKENS,)))),
    ("plan: a batch holds from 1", lambda given: plan(given, given.x, max_tokens=0)),
    ("plan: no tensor is named 'x'", lambda given: plan(given, given.x, observed=["x"])),
    ("name: 'a/b' is empty or has a slash", lambda given: given.x.named("a/b")),
    ("threads must be from 1", lambda given: Backend(None, -1)),
    ("the data is not whole rows", lambda given: get_backend(None).convert(np.zeros(7, np.uint8), 0, 0, 2)),
]


@pytest.mark.parametrize(("message", "action"), GRAPH_ERRORS, ids=[message for message, _ in GRAPH_ERRORS])
def test_graph_errors(given, message, action):
    with pytest.raises(ArgumentError, match=f"^{message}"):
        action(given)
    assert Cache(given.graph, Type.F16, 0).bytes_for(1) == 0, "a refused op must add no layer or state"
    assert given.graph.block == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda given, memory: ops.to_float(memory),
        lambda given, memory: memory[:, None],
        lambda given, memory: memory.named("memory"),
        lambda given, memory: ops.attend(given.heads, memory, scale=1.0, sinks=memory),
        plan,
    ],
)
def test_remembered_keys_have_no_values_to_read(given, use):
    with pytest.raises(ArgumentError, match="can only be attended to"):
        use(given, ops.remember(given.heads, given.heads))


def test_a_sequence_stays_far_from_the_largest_position():
    graph = Graph()
    sequence = Sequence(Cache(graph, Type.F32, 0))
    with pytest.raises(ArgumentError, match=f"holds from 0 to {2**30} tokens"):
        sequence.restore(graph, 2**30 + 1, bytes)
    sequence.restore(graph, 2**30, bytes)
    with pytest.raises(ContextFullError, match=f"at most {2**30} tokens"):
        Plan(graph, get_backend("reference"), [], 1).run([sequence], [1], [])


def test_the_number_of_different_windows_is_limited(given):
    for window in [*range(8), 7]:
        ops.remember(given.heads, given.heads, window=window)
    with pytest.raises(UnsupportedError, match="at most 8 different windows"):
        ops.remember(given.heads, given.heads, window=8)


@pytest.mark.parametrize("convert", [int, bool, range, operator.index])
@pytest.mark.parametrize("dimension", [TOKENS, OUTPUTS], ids=repr)
def test_a_symbolic_dimension_has_no_value(convert, dimension):
    with pytest.raises(ArgumentError, match=f"the number of {dimension!r} is not known"):
        convert(Graph().input((dimension, 3)).shape[0])


@pytest.mark.parametrize(
    ("message", "action"),
    [
        ("'mmx' is unknown", lambda: Backend("mmx")),
        ("weight: type 15", lambda: Weight(Type.Q8_K, [256])),
        ("no encoder for Q6_K", lambda: get_backend(None).convert(np.zeros(1024, np.uint8), 0, Type.Q6_K, 256)),
        ("F32, F16, Q8_0 or Q4_0", lambda: Cache(Graph(), Type.Q5_1, 0)),
    ],
)
def test_unsupported_requests(message, action):
    with pytest.raises(UnsupportedError, match=message):
        action()


def test_only_products_and_look_ups_read_a_packed_weight(given):
    weight = random_matrix(np.random.default_rng(1), Type.F32, 4, 6).weight(get_backend(INSTRUCTION_SETS[0]))
    with pytest.raises(ArgumentError, match=r"^add: cannot read a packed"):
        plan(given, given.heads + weight)


X = np.ones((4, 1, 2), np.float32)
BATCH_ERRORS = [
    ("at most 4 tokens", lambda run, one, other: run([one], [8], [np.tile(X, (2, 1, 1))])),
    ("a sequence has no tokens", lambda run, one, other: run([one, other], [4, 0], [X])),
    ("a sequence has no tokens", lambda run, one, other: run([one, other], [5, -1], [X])),
    ("a sequence appears twice", lambda run, one, other: run([one, one], [2, 2], [X])),
    ("different caches", lambda run, one, other: run([one, Sequence(Cache(Graph(), 0, 0))], [2, 2], [X])),
    ("made for another graph", lambda run, one, other: run([Sequence(Cache(Graph(), 0, 0))], [4], [X])),
    ("belongs to another cache", lambda run, one, other: Sequence(Cache(Graph(), 0, 0), one)),
    ("output row 4 is not", lambda run, one, other: run([one], [4], [X], [4])),
    ("output row -1 is not", lambda run, one, other: run([one], [4], [X], [-1])),
    ("at most 4 output rows", lambda run, one, other: run([one], [4], [X], [0] * 5)),
    ("a count for each sequence", lambda run, one, other: run([one, other], [4], [X])),
    ("an array for each input", lambda run, one, other: run([one], [4], [])),
    (r"float32 \(3, 1, 2\), not float32 \(4, 1, 2\)", lambda run, one, other: run([one], [3], [X])),
    ("not float64", lambda run, one, other: run([one], [4], [X.astype(np.float64)])),
    ("not list", lambda run, one, other: run([one], [4], [X.tolist()])),
    (r"not float32 \(3, 1, 2\)", lambda run, one, other: run([one], [4], [X], outputs=[X[:3].copy()])),
    ("contiguous", lambda run, one, other: run([one], [4], [X[::-1]])),
]


@pytest.mark.parametrize(("message", "action"), BATCH_ERRORS, ids=[message for message, _ in BATCH_ERRORS])
def test_batch_errors(message, action):
    program = Program("reference", lambda x: attention(x, x), X)
    sequences = program.new_sequence(), program.new_sequence()
    with pytest.raises(ArgumentError, match=message):
        action(program.plan.run, *sequences)
    assert (*map(len, sequences), program.cache.used_bytes) == (0, 0, 0)
    assert (program.step(sequences, [1, 3], [X]) == 1).all()


@pytest.mark.parametrize(
    "other",
    [
        lambda x: attention(x, x, window=2),
        lambda x: attention(x, x) + ops.neighbours(x, 1)[:, 0],
        lambda x: ops.group_norm(attention(x, x), 0),
    ],
)
def test_a_cache_fits_only_the_same_windows_states_and_blocks(other):
    with pytest.raises(ArgumentError, match="made for another graph"):
        Program("reference", other, X).append(Program("reference", lambda x: attention(x, x), X).new_sequence(), 0, 1)


def test_token_counts_of_a_narrow_type_do_not_wrap():
    program = Program("reference", lambda x: x + 1, np.zeros(300, np.float32))
    # The arrays are the starts of longer ones, so that a core that accepts them overruns nothing.
    source, target = np.zeros((2, 300), np.float32)[:, : 300 - 256]
    sequences = program.new_sequence(), program.new_sequence()
    with pytest.raises(ArgumentError, match=r"\(300,\)"):
        program.plan.run(sequences, np.uint8([200, 100]), [source], outputs=[target])
