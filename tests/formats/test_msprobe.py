import io
import json
import os
from math import inf, nan

import pytest

from dumpwatch import table
from dumpwatch.errors import IncompleteError
from dumpwatch.sources.msprobe import dump_json as msprobe_json
from dumpwatch.table import FINITENESS_UNKNOWN, INF_UNKNOWN, NAN, NEG_INF, POS_INF
from tests.support.dump_files import call, dump_json, probed
from tests.support.folders import Folder, kinds
from tests.support.kit import npy

FILE = "dump.json"
BACKWARD = {"input": [probed()], "output": [probed()]}


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path, "step0/rank0")


def read(folder, data, final=False, task="statistics"):
    folder.write(FILE, dump_json(data, task))
    return folder.read(final)


@pytest.mark.parametrize(
    ("tensor", "flags", "known"),
    [
        (probed(), 0, {"max": 1.5, "min": -0.5, "mean": 0.25, "l2": 2.0, "count": 6, "nan": 0, "zero": None}),
        (probed(nan, nan, nan, nan), NAN | INF_UNKNOWN, {"max": None, "nan": None, "pos_inf": None}),
        (probed("NaN", "NaN", "NaN", "NaN"), NAN | INF_UNKNOWN, {"max": None}),
        (probed(3.0, -inf, -inf, inf), NEG_INF, {"max": 3.0, "min": None, "mean": None, "pos_inf": 0}),
        (probed(inf, -inf, nan, inf), POS_INF | NEG_INF, {"nan": 0}),
        (probed(6e4, 5e4, inf, inf, dtype="torch.float16"), 0, {"dtype": "float16", "mean": None, "l2": None}),
        (probed(-2.0, -2.0, -2.0, -2.0, shape=(), dtype="Float32"), 0, {"dtype": "float32", "l2": 2.0, "count": 1}),
        (probed(True, False, None, None, dtype="torch.bool"), 0, {"max": 1, "min": 0, "mean": None}),
        (probed(None, None, None, None, shape=(0, 3)), 0, {"count": 0}),
        (probed(None, None, None, None, dtype="torch.float8_e5m2"), FINITENESS_UNKNOWN, {"nan": None}),
        (probed(dtype="torch.complex64"), 0, {"min": None, "nan": 0}),
    ],
)
def test_statistics_are_kept_only_where_they_are_of_finite_elements(folder, tensor, flags, known):
    records = read(folder, {"Torch.exp.0.forward": {"output": [tensor]}})
    assert records.rows["flags"].tolist() == [flags | table.REPORTED]
    assert {name: getattr(folder.statistics(records)[0], name) for name in known} == known


def test_every_tensor_of_a_record_has_a_slot_and_a_label(folder):
    module = {
        "input_args": [[probed(), None], {"type": "float", "value": -inf}, {"type": "str", "value": 'a": NaN, b'}],
        "input_kwargs": {"mask": probed(), "dtype": {"type": "torch.dtype", "value": "x"}, "shape": None},
        "output": [None, {"logits": probed()}],
        "parameters": {"weight": probed(requires_grad=True)},
    }
    data = {
        "Module.NaN.0.Infinity.forward.0": module,
        "Module.NaN.0.Infinity.parameters_grad.0": {"weight": [probed()]},
    }
    records = read(folder, data | {"Tensor.add_.12.backward": BACKWARD})
    assert [(t.op_type, t.io, t.slot, t.label) for t in folder.tensors(records)] == [
        ("Infinity", "input", 0, "input_args.0.0"),
        ("Infinity", "input", 1, "input_kwargs.mask"),
        ("Infinity", "input", 2, "parameters.weight"),
        ("Infinity", "output", 0, "output.1.logits"),
        ("Infinity", "output", 0, "weight"),
        ("add_", "input", 0, "input.0"),
        ("add_", "output", 0, "output.0"),
    ]
    assert folder.nodes(records)[0] == "Module.NaN.0.Infinity.forward.0"
    assert (records.rows["flags"] & table.REQUIRES_GRAD).nonzero()[0].tolist() == [2]


@pytest.mark.parametrize("odd", [{"input_args": [3]}, {"input_kwargs": {"a": {"b": {}}}}, {"note": "x"}])
def test_a_record_of_an_unusual_form_gives_the_same_rows(folder, odd):
    record = {"input": [None, [probed(nan, -inf, requires_grad=True)]], "output": [probed(shape=()), {"type": "int"}]}
    usual = read(folder, {"Torch.a.0.backward": record})
    folder.write(FILE, dump_json({"Torch.a.0.backward": record | odd}))
    assert folder.anew().read().rows.tobytes() == usual.rows.tobytes()
    assert len(usual.rows) == 2


@pytest.mark.parametrize("shape", [None, 3, "ab", [2, None], [[2]], [2.0]])
def test_a_tensor_without_a_plain_shape_keeps_its_statistics(folder, shape):
    (known,) = folder.statistics(read(folder, {"Torch.a.0.forward": {"output": [probed() | {"shape": shape}]}}))
    assert (known.shape, known.count, known.max) == ((-1,), None, 1.5)


@pytest.mark.parametrize("piece_bytes", [1, 2, 3, 7, 50])
def test_bare_words_are_found_wherever_the_file_is_cut_into_pieces(folder, monkeypatch, piece_bytes):
    whole = read(folder, {"Torch.NaN.0.forward": call(probed(nan, -inf, nan, inf), probed(inf))})
    monkeypatch.setattr(msprobe_json, "_PIECE_BYTES", piece_bytes)
    assert folder.anew().read().rows.tobytes() == whole.rows.tobytes()
    assert len(whole.rows) > 1


def test_level_debug(folder):
    folder.write("debug.json", dump_json({"x.0.debug": [probed(nan, nan), 3], "x_grad.0.debug": None}))
    assert [(t.op_type, t.node, t.label) for t in folder.tensors(folder.read())] == [("x", "x.0.debug", "output.0")]


def test_old_versions_parameter_gradients_move_to_where_they_were_computed(folder):
    data = {}
    for number, layer in enumerate("ab"):
        data[f"Functional.linear.{number}.forward"] = data[f"Module.{layer}.Linear.forward.0"] = call()
        data[f"Module.{layer}.Linear.parameters_grad"] = {"weight": [probed()]}
    backward = ["Functional.linear.1.backward", "Module.b.Linear.backward.0", "Module.a.Linear.backward.0"]
    data |= dict.fromkeys([*backward, "Functional.linear.0.backward"], BACKWARD) | {"Tensor.add_.0.forward": call()}
    assert list(dict.fromkeys(folder.nodes(read(folder, data))))[4:] == [
        *backward[:2],
        "Module.b.Linear.parameters_grad",
        backward[2],
        "Functional.linear.0.backward",
        "Module.a.Linear.parameters_grad",
        "Tensor.add_.0.forward",
    ]


def test_each_rewrite_gives_only_what_is_new_and_the_whole_equals_one_reading(folder):
    inputs_only = {"input_args": [probed()]}
    gradients, a, b, net = (
        "Module.fc.Linear.parameters_grad",
        "Torch.a.0.forward",
        "Torch.b.0.forward",
        "Module.Net.forward.0",
    )
    flushes = [
        {},
        {net: inputs_only, a: call(), b: inputs_only},
        {net: inputs_only, a: call(), b: call()},
        {a: call(), b: call(), net: call(), gradients: {"weight": [None], "bias": [probed()]}},
        {a: call(), b: call(), net: call(), gradients: {"weight": [probed()], "bias": [probed(9.5)]}},
    ]
    pieces = []
    for data in flushes:
        folder.write(FILE, dump_json(data)[:-9])
        assert kinds(folder.read()) == {FILE: "incomplete"}
        pieces.append(read(folder, data))
    whole = folder.anew().read()
    assert [len(piece.rows) for piece in pieces] == [0, 3, 1, 3, 1]
    assert sorted(identity for piece in pieces for identity in piece.identities) == sorted(whole.identities)
    assert table.join(piece.rows for piece in pieces)[:6].tobytes() == whole.rows[:6].tobytes()
    assert {piece.generation for piece in pieces[1:]} == {whole.generation} != {0}


def test_the_inputs_of_a_module_that_never_returned_are_read_in_the_end(folder):
    read(folder, {"Module.Net.forward.0": {"input_args": [probed(nan, nan)]}, "Torch.a.0.forward": call()})
    assert folder.nodes(folder.read(final=True)) == ["Module.Net.forward.0"]


def test_an_unchanged_file_is_not_parsed_again(folder, monkeypatch):
    read(folder, {"Torch.a.0.forward": call()})
    monkeypatch.delattr(msprobe_json, "parse")
    assert folder.read(final=True).files == []


def test_a_restart_into_the_same_folder_is_a_new_generation(folder):
    zeros = {"Torch.zeros.0.forward": {"output": [probed(0.0, 0.0, 0.0, 0.0)]}}
    first = read(folder, zeros | {"Torch.a.0.forward": call()})
    read(folder, {})
    second = read(folder, zeros | {"Torch.a.0.forward": call(probed(7.5))})
    assert len(second.rows) == 3
    assert 0 != first.generation != second.generation != 0


def test_a_restart_that_begins_identically_still_has_its_other_values_checked(folder):
    read(folder, {"Torch.a.0.forward": call(), "Torch.b.0.forward": call()})
    records = read(folder, {"Torch.a.0.forward": call(), "Torch.b.0.forward": call(probed(nan, nan))})
    assert (records.rewritten, (records.rows["flags"] & NAN).tolist()) == (True, [0, 0, 0, NAN])


def test_a_tensor_file_is_measured_and_one_never_written_leaves_the_statistics(folder):
    folder.write("dump_tensor_data/a.npy", npy([1.0]))
    assert kinds(read(folder, {}, True, task="tensor")) == {FILE: "incomplete"}
    outputs = probed(nan, nan, data_name="a.npy", requires_grad=True), probed(inf, data_name="b.pt")
    records = read(folder, {"Torch.a.0.forward": {"output": outputs}}, task="tensor")
    assert (records.files, records.problems) == ([str(folder.path / "dump_tensor_data/a.npy")], {})
    assert records.rows["flags"].tolist() == [table.REQUIRES_GRAD]
    records = folder.read(final=True)
    assert (records.files, records.rows["flags"].tolist()) == ([""], [POS_INF | table.REPORTED])


def test_the_statistics_serve_for_a_type_that_cannot_be_measured(folder):
    folder.write("dump_tensor_data/a.npy", b"")
    records = read(
        folder, {"Functional.fft.0.forward": {"output": [probed(inf, dtype="Complex64", data_name="a.npy")]}}
    )
    assert (records.files, records.rows["flags"].tolist()) == ([""], [POS_INF | table.REPORTED])


@pytest.mark.parametrize("name", ["../../../outside.npy", "{root}/outside.npy", "link.npy", "..", "a\0.npy"])
def test_a_data_name_cannot_leave_its_folder(folder, name):
    (folder.root / "outside.npy").write_bytes(npy([1.0]))
    (folder.path / "dump_tensor_data").mkdir()
    os.symlink(folder.root / "outside.npy", folder.path / "dump_tensor_data/link.npy")
    records = read(folder, {"Torch.a.0.forward": {"output": [probed(data_name=name.format(root=folder.root))]}}, True)
    assert records.files == [""]
    assert bool(records.problems) == ("/" in name)


def test_text_cut_off_anywhere_is_incomplete():
    text = json.dumps({"data": {"Torch.é.0.forward": call(probed(nan, -inf))}}, ensure_ascii=False).encode()
    for end in range(len(text)):
        with pytest.raises(IncompleteError):
            msprobe_json.parse(msprobe_json.load(io.BytesIO(text), end), table.Catalog())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[1]", "not a dump.json"),
        ('{"task": "statistics"}', "data"),
        ('{"data": {"a": 3}}', "not a dump.json"),
        ('{"data": {,}}', "malformed"),
        ('{"data": {"a": {"output": ' + "[" * 100_000 + "]" * 100_000 + "}}}", "nested"),
        (dump_json({"a": call({"k" * 2000: probed()})}), "longer than"),
        (dump_json({"a": call(probed("high"))}), "not a number"),
        (dump_json({"a": call(probed([1]))}), "not a number"),
        (dump_json({"a": call(probed(shape=[2**64]))}), "shape"),
        (dump_json({}).encode("utf-16"), "UTF-8"),
        (dump_json({"Torch.a.0.backward": BACKWARD, "Torch.a.0.forward": call()}), "sorted"),
    ],
    ids=range(11),
)
def test_a_malformed_file_is_unreadable_and_says_why(folder, text, cause):
    folder.write(FILE, text)
    problem = folder.read().problems[FILE]
    assert problem.kind == "unreadable"
    assert cause in problem.reason


def test_a_file_saved_on_windows_reads_the_same(folder):
    data = {"Torch.a.0.forward": call(probed(1.0, -inf, nan, inf))}
    clean = read(folder, data)
    folder.write(FILE, "\ufeff" + dump_json(data).replace("\n", "\r\n"))
    assert folder.anew().read().rows.tobytes() == clean.rows.tobytes()


@pytest.mark.parametrize("dump", ["torch_diverge_statistics", "torch_diverge_v8.3.3", "torch_diverge_v1.3.0"])
def test_in_every_version_the_first_non_finite_row_is_the_true_origin(samples, dump):
    (worker,) = (samples("msprobe") / dump / "step3").iterdir()
    folder = Folder(samples("msprobe") / dump, f"step3/{worker.name}")
    rows = folder.ordered(folder.read())
    first = folder.catalog.tensors[rows["tensor"][(rows["flags"] & table.NON_FINITE).nonzero()[0][0]]]
    assert (first.node, first.io) == ("Torch.exp.0.forward", "output")
