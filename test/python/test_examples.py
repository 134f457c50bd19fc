"""The examples do what the README says."""

import digits
import finetune_gpt2
import pytest


def test_demo_reaches_97_percent(capsys):
    assert digits.main() >= 0.97
    assert "PythonOp digits.Quantize" in capsys.readouterr().out


def test_fine_tuning_follows_eager(tmp_path, capsys, pytestconfig):
    text = tmp_path / "text.txt"
    text.write_text((pytestconfig.rootpath / "LICENSE").read_text())
    arguments = [str(text), "--steps", "20", "--no-dropout"]
    expected = finetune_gpt2.main([*arguments, "--eager"])
    capsys.readouterr()
    assert finetune_gpt2.main(arguments) == pytest.approx(expected, rel=1e-3)
    lines = capsys.readouterr().out.splitlines()
    assert len({line.split()[3] for line in lines if line.startswith("step")}) > 3
    assert ["captures", "1"] in [line.split() for line in lines]


@pytest.mark.parametrize("content", [None, b"\n\n", b"\xff\xfe\xff"])
def test_fine_tuning_names_a_bad_file(content, tmp_path, capsys):
    text = tmp_path / "bad.txt"
    if content:
        text.write_bytes(content)
    with pytest.raises(SystemExit):
        finetune_gpt2.main([str(text)])
    assert "bad.txt" in capsys.readouterr().err
