"""C programs and callbacks, built against the installed package."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pyllm
from pyllm.errors import ArgumentError, CancelledError, UnsupportedError
from tests.support.forward import random_ids
from tests.support.memories import assert_same_logits, load_fixture
from tests.support.models import write_gguf

ROOT = Path(__file__).parents[2]
IDS = random_ids(12, 150)
CALLBACKS = r"""
#include <pyllm.h>
#include <stdio.h>
#include <string.h>

int PyGILState_Check(void);

struct record { int asked, shown, held_the_gil, stops_at; char text[256]; float weights[1024]; };

bool count(void *user, pyllm_eval_phase phase, pyllm_node *node) {
    struct record *record = user;
    record->held_the_gil |= PyGILState_Check();
    if (phase == PYLLM_EVAL_ASK)
        return ++record->asked && strcmp(node->name, "logits");
    return ++record->shown != record->stops_at;
}

bool describe(void *user, pyllm_eval_phase phase, pyllm_node *node) {
    struct record *record = user;
    int32_t width = -1;
    if (phase == PYLLM_EVAL_ASK)
        return pyllm_attention_weights(node, NULL, &width) == PYLLM_INVALID_ARGUMENT;
    pyllm_attention_weights(node, record->weights, &width);
    sprintf(record->text, "%s %s(%s) %s [%ld, %ld, %ld] by %ld, %ld on %d, at %ld:%d, %d wide", node->name,
            pyllm_op_name(pyllm_tensor_op(node->tensor)), pyllm_tensor_name(pyllm_tensor_input(node->tensor, 0)),
            pyllm_type_name(node->layout.type), node->rows, node->layout.shape[0], node->layout.shape[1],
            node->strides[0], node->strides[1], pyllm_tensor_device(node->tensor), node->sequences[1],
            node->positions[1], width);
    return true;
}

bool silence(void *user, pyllm_eval_phase phase, pyllm_node *node) {
    for (int64_t row = 0; phase == PYLLM_EVAL_SHOW && row < node->rows; row++)
        memset((float *)node->data + row * node->row_stride, 0, node->layout.shape[0] * sizeof(float));
    return node->changed = true;
}
"""


class Record(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("asked", "shown", "held_the_gil", "stops_at")),
        ("text", ctypes.c_char * 256),
        ("weights", ctypes.c_float * 1024),
    )


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    target = tmp_path_factory.mktemp("c") / "callbacks.so"
    flags = [f"-I{pyllm.get_include()}", f"-L{pyllm.get_library_dir()}", "-lpyllm_core"]
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", target, *flags], input=CALLBACKS.encode(), check=True)
    return ctypes.CDLL(target)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    options = [f"-Dpyllm_DIR={pyllm.get_cmake_dir()}", "-DCMAKE_C_FLAGS=-Wall -Werror"]
    subprocess.run(["cmake", "-S", ROOT / "examples/c", "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder


def capsule(function, user, name=b"pyllm_eval_callback"):
    pointer = ctypes.c_void_p
    make = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, ctypes.c_char_p, pointer)(("PyCapsule_New", ctypes.pythonapi))
    result = make(function, name, None)
    ctypes.pythonapi.PyCapsule_SetContext(ctypes.py_object(result), ctypes.byref(user))
    return result


def test_a_program_runs_a_graph_without_python(examples):
    assert subprocess.check_output([examples / "graph"], env={}, text=True) == (
        "product = matmul(F32 [2, 3], F32 [tokens, 3]): F32 [tokens, 2]\n"
        "  min -3, max 7, mean 2.5, rms 4.84768, 0 not finite\n"
        "  sequence 0, position 0: 6 0\n"
        "  sequence 0, position 1: 7 -3\n"
        "relu: 6 0, 7 0\n"
    )
    assert "python" not in re.sub(r"=>.*", "", subprocess.check_output(["ldd", examples / "graph"], text=True))


def test_the_example_callback_finds_the_peak(examples, path, model):
    command = [sys.executable, "examples/c/callback.py", path, examples / "libcallback.so"]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True)
    states = np.abs(model.hidden_states(model.tokenizer.encode("The capital of France is"))[1:])
    layer, position, _ = np.unravel_index(states.argmax(), states.shape)
    assert output == f"{states.max():.6g} in blk.{layer}.out, at position {position}\n"


@pytest.mark.parametrize("attach", [capsule, lambda function, user: (function, ctypes.byref(user))])
def test_a_callback_is_asked_once_and_runs_without_the_gil(library, model, attach):
    record, nodes = Record(), len(model.trace(IDS, ["*", "*/*"]))
    context = model.context(on_eval=attach(library.count, record))
    assert (record.asked, record.shown) == (nodes, 0)
    assert_same_logits(context.decode(IDS), model.context().decode(IDS))
    context.decode([1])
    assert (record.asked, record.shown, record.held_the_gil) == (nodes, 2 * (nodes - 1), 0)


def test_a_callback_stops_the_step_which_is_undone(library, model):
    context = model.context(on_eval=(library.count, ctypes.pointer(Record(stops_at=3))), eval_names="blk.*.attn_out")
    context.decode(IDS[:5])
    with pytest.raises(CancelledError, match=r"stopped the step at blk\.0\.attn_out"):
        context.decode([1, 2, 3])
    assert_same_logits(context.decode(IDS[5:]), model.context().decode(IDS))


def test_what_a_node_holds(library, model):
    record = Record()
    model.context(on_eval=(library.describe, ctypes.byref(record)), eval_names="blk.1.attn_heads").decode(IDS, seq=9)
    assert record.text.decode() == (
        "blk.1.attn_heads attention(blk.1.attn_queries) F32 [12, 4, 16] by 16, 1 on 0, at 9:1, 12 wide"
    )
    expected = model.trace(IDS, "blk.1.attn_weights")["blk.1.attn_weights"]
    np.testing.assert_array_equal(record.weights[: expected.size], expected.ravel())


def test_a_callback_changes_a_tensor(library, model, test_data):
    zeros = model.context(on_eval=lambda seen: np.zeros_like(seen.values), eval_names="blk.0.attn_out").decode(IDS)
    options = {"on_eval": library.silence, "eval_names": "blk.0.attn_out"}
    assert_same_logits(model.context(**options).decode(IDS), zeros)
    assert model.generate(IDS, max_tokens=1, temperature=0, ignore_eos=True, **options).tokens == [zeros.argmax()]
    (context := load_fixture(test_data, "mamba2").context(**options)).decode(IDS)
    with pytest.raises(UnsupportedError, match="changed by on_eval"):
        context.rewind(0, 5)


def test_what_is_no_callback(library, model):
    cases = [capsule(library.count, Record(), b"other"), ctypes.CFUNCTYPE(None)(), (library.count, Record()), (1, 2)]
    for case in cases:
        with pytest.raises(ArgumentError, match="on_eval"):
            model.context(on_eval=case)


def test_watching_for_a_debugger_changes_nothing_else(tmp_path, monkeypatch):
    model, seen = pyllm.load(write_gguf(tmp_path / "model.gguf", experts=4), threads=1), []
    expected = model.context().decode(IDS)
    monkeypatch.setenv("PYLLM_BREAK_AT", "*")
    assert_same_logits(model.context(on_eval=seen.append, eval_names="blk.1.out").decode(IDS), expected)
    assert [each.name for each in seen] == ["blk.1.out"]


@pytest.mark.parametrize("user", [7, "text", b"bytes", 1.5])
def test_user_data_must_be_a_pointer(model, user):
    with pytest.raises(ArgumentError, match="user data must be a pointer"):
        model.context(on_eval=(ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True), user))
