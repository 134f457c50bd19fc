"""The examples do what the README says."""

import digits
import finetune_gpt2
import lora
import pytest
import torch_to_cpp


def test_demo_reaches_97_percent(capsys):
    assert digits.main() >= 0.97
    assert "PythonOp digits.Quantize" in capsys.readouterr().out


@pytest.mark.long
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


@pytest.mark.long
def test_lora_follows_eager(tmp_path, capsys, pytestconfig):
    text = pytestconfig.rootpath / "LICENSE"
    arguments = [str(text), "--steps", "6", "--batch", "2", "--length", "16", "--no-dropout"]
    expected = lora.main([*arguments, "--eager"])
    assert lora.main([*arguments, "--output", str(tmp_path)]) == pytest.approx(expected, rel=1e-4)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["calls", "in", "the", "runtime", "6"] in lines
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_module_comes_back_from_cpp_trained():
    assert torch_to_cpp.main([]) >= 0.97


@pytest.mark.parametrize("content", [None, b"\n\n", b"\xff\xfe\xff"])
def test_fine_tuning_names_a_bad_file(content, tmp_path, capsys):
    text = tmp_path / "bad.txt"
    if content:
        text.write_bytes(content)
    with pytest.raises(SystemExit):
        finetune_gpt2.main([str(text)])
    assert "bad.txt" in capsys.readouterr().err
