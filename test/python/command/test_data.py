"""Data files as people save them. A model that returns its input shows what was read."""

import re

import numpy as np
import onnx
import pytest
from exports import ortt
from safetensors.numpy import save_file

X = np.array([[1.5, -2, 1234.5], [0.25, 1e-5, 7], [3, 4, 5]], np.float32)
CLEAN = "a,b,c\n1.5,-2,1234.5\n0.25,1e-05,7\n3,4,5\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """<ir_version: 8, opset_import: ["": 17]>
        g (float[n, 3] x) => (float[n, 3] z) { z = Identity(x) }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")


def read(*arguments):
    ortt("run", "model.onnx", *arguments, "-o", "seen.npy")
    return np.load("seen.npy")


def write(folder, text):
    (folder / "data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return "data.csv"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.partition("\n")[2],
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", ", ", "   ", " ; ")),
        *(
            CLEAN.replace("\n", end)
            for end in ("\r\n", "\r", "\n\n", ",,\n", "\n,,\n", "\n# note\n")
        ),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        CLEAN.replace("a", "größe").encode("cp1252"),
        EUROPEAN,
        EUROPEAN.replace(";", "\t"),
        EUROPEAN.replace("1234", "1.234"),
        EUROPEAN.replace("1234", "1\u202f234").replace("-2", "\u22122"),
        re.sub(r"[^;\n]+", r'"\g<0>"', EUROPEAN).replace(";", ","),
        CLEAN.replace("1234.5", '"1,234.5"'),
        "sep=;\n" + EUROPEAN,
        "Measurements, 3 of them\n\n" + EUROPEAN,
        "Report 2024,,\nExported by hand,,\n,,\n" + CLEAN,
        CLEAN.replace("a,b", '"a, ""first""\nline",b'),
        CLEAN.replace("3,4", "a,b,c\n3,4"),
        ",a,b,c\n0,1.5,-2,1234.5\n1,0.25,1e-05,7\n2,3,4,5\n",
        ",0,1,2\n0,1.5,-2,1234.5\n1,0.25,1e-05,7\n2,3,4,5\n",
        "Label,a,b,c\ncat,1.5,-2,1234.5\ndog,0.25,1e-05,7\ncat,3,4,5\n",
        re.sub("(?m)^(?=.)", ",", CLEAN),
    ],
)
def test_csv_reads_as_the_clean_one(tmp_path, text):
    np.testing.assert_array_equal(read(write(tmp_path, text)), X, strict=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("a,b,c\n", "no rows of numbers"),
        (CLEAN.replace("-2", ""), "line 2, column 'b': the value is missing"),
        (CLEAN.replace("-2", "N/A"), "line 2, column 'b': 'N/A' is not a number"),
        (CLEAN.replace("-2", "nan"), "line 2, column 'b': 'nan' is not a number"),
        (CLEAN.replace("-2", "2%"), "line 2, column 'b': '2%' is not a number"),
        (CLEAN.replace("1.5,-2,1234.5", "?,?,?"), "line 2, column 'a': '\\?' is not a number"),
        (CLEAN.replace("1.5,-2,1234.5", "1.5,,"), "line 2, column 'b': the value is missing"),
        (CLEAN.replace(",4,5", ",4"), "line 4, column 'c': the value is missing"),
        (CLEAN.replace("0.25", "0,25"), "line 3 has 4 values, but the table has 3 columns"),
        (CLEAN + "Total,2,3\n", "line 5, column 'a': 'Total' is not a number"),
        (CLEAN.replace("7", '"7'), "line 3: a quote is never closed"),
        (EUROPEAN.replace("0,25", "0.25"), "line 3 has a decimal point .* line 2 a decimal comma"),
        ("a;b;c\n1.234;2;3\n", "line 2: '1.234' may have a decimal mark .* --decimal"),
        ('a,b,c\n"1,234",2,3\n', "line 2: '1,234' may have a decimal mark .* --decimal"),
        (CLEAN.replace("0.25", "#N/A"), "line 3, column 'a': '#N/A' is not a number"),
        ("400,410,420,kind\n5,6,7,cat\n", "line 1 may be a header or data"),
        ("NA,NA,3\n5,6,7\n1,2,3\n", "line 1 may be a header or data"),
        ("0,1,2\n5,6,7\n", "line 1 may be a header or data"),
        ("a,b\n1,2\n", r"each row has the shape \[2\], but the model takes \[3\]"),
        ("a,b,c\n1e39,2,3\n", "does not fit in float32"),
        (b"PK\3\4\0\0", "not a text file"),
    ],
)
def test_csv_that_is_faulty_or_in_doubt_gets_a_message(tmp_path, text, message):
    assert re.fullmatch(
        f"ortt: data.csv.*{message}.*\n", ortt("run", "model.onnx", write(tmp_path, text), status=1)
    )


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a;b;c\n1.234;2;3\n", ("--decimal", "comma"), [[1234, 2, 3]]),
        ("a;b;c\n1.125;2;3\n", ("--decimal", "point"), [[1.125, 2, 3]]),
        ("0,1,2\n5,6,7\n", ("--header", 1), [[5, 6, 7]]),
        ("0,1,2\n5,6,7\n", ("--header", 0), [[0, 1, 2], [5, 6, 7]]),
        ("day,a,b,c\n01.02.2024,TRUE,2,3\n", ("--ignore", "day"), [[1, 2, 3]]),
        ("9,1,2,3\n", ("--target", 1), [[1, 2, 3]]),
    ],
)
def test_csv_options_settle_doubts(tmp_path, text, options, expected):
    np.testing.assert_array_equal(read(write(tmp_path, text), *options), expected)


def test_named_classes(tmp_path):
    data = write(tmp_path, "a,b,c,kind\n9,0,0,ant\n0,0,9,cow\n0,9,0,bee\n9,0,0,bee\n")
    printed = ortt("run", "model.onnx", data, "--loss", "cross-entropy")
    assert "classes, from 0: 'ant', 'bee', 'cow'" in printed
    assert "accuracy 75.00%" in printed
    data = write(tmp_path, "a,b,c,kind\n0,0,9,cow\n0,9,0,bee\n")
    assert "has 3 classes, but the data names 2" in ortt(
        "run", "model.onnx", data, "--loss", "cross-entropy", status=1
    )


def test_run_refuses_to_lose_weights_or_to_join_other_axes():
    np.save("data.npy", np.ones((4, 3)))
    save_file({}, "w.safetensors")
    assert "would overwrite" in ortt(
        "run",
        "model.onnx",
        "data.npy",
        "--weights",
        "w.safetensors",
        "-o",
        "w.safetensors",
        status=1,
    )
    model = onnx.load("model.onnx")
    model.graph.node[0].op_type = "Transpose"
    onnx.save(model, "model.onnx")
    assert read("data.npy").shape == (3, 4)
    assert "does not count rows" in ortt(
        "run", "model.onnx", "data.npy", "--batch-size", 2, status=1
    )


@pytest.mark.parametrize(
    "array", [X, np.asfortranarray(X), X.astype(">f4"), X.astype(">f8", order="F"), X[:, None]]
)
def test_arrays_in_any_form(array):
    np.save("data.npy", array)
    np.savez("plain.npz", array)
    np.savez_compressed("packed.npz", other=np.arange(2), x=array)
    for source in ("data.npy", "x=data.npy", "plain.npz", "packed.npz"):
        np.testing.assert_array_equal(read(source), X, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "bool", "float16", "float64"])
def test_other_element_types(dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    np.save("data.npy", array)
    save_file({"x": array}, "data.safetensors")
    for source in ("data.npy", "data.safetensors"):
        np.testing.assert_array_equal(read(source), array)


@pytest.mark.parametrize("name", ["data.npy", "data.npz", "data.safetensors"])
def test_every_truncation_is_refused(tmp_path, name):
    np.save("data.npy", X)
    np.savez_compressed("data.npz", x=X)
    save_file({"x": X}, "data.safetensors")
    whole = (tmp_path / name).read_bytes()
    for size in range(0, len(whole), 13):
        (tmp_path / name).write_bytes(whole[:size])
        assert ortt("run", "model.onnx", name, status=1).startswith(f"ortt: {name}: ")
