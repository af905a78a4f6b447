"""examples/transformers_model.py gives transformers' own tokens, and notices when it does not."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import checkpoints
import pytest
import torch

import ascend_sfa as sfa

SCRIPT = Path(__file__).parents[2] / "examples" / "transformers_model.py"
SAME = "The tokens are the same."
example = runpy.run_path(str(SCRIPT))


def test_it_runs_as_a_script_without_the_stand_ins():
    package = Path(sfa.__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": str(package)}
    run = subprocess.run(
        [sys.executable, SCRIPT], env=environment, capture_output=True, text=True, timeout=600
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert SAME in run.stdout


def test_glm_with_a_shared_selection_gives_the_same_tokens(capsys):
    assert example["main"](["--family", "glm"]) == 0
    assert SAME in capsys.readouterr().out


def test_a_checkpoint_with_experts_gives_the_same_tokens(tmp_path, capsys):
    checkpoints.write(checkpoints.glm_moe(), tmp_path)
    assert example["main"](["--checkpoint", str(tmp_path)]) == 0
    assert SAME in capsys.readouterr().out


class SelectsTheWorstKeys:
    """A layer whose indexer scores have the wrong sign, which matters only beyond K keys."""

    real_layer = sfa.Layer

    def __init__(self, config):
        self._layer = self.real_layer(config)

    def __getattr__(self, name):
        return getattr(self._layer, name)

    def forward(self, *arguments, **selection):
        if "index_weights" in selection:
            selection["index_weights"] = -selection["index_weights"]
        return self._layer.forward(*arguments, **selection)


@pytest.mark.parametrize("family", ["deepseek", "glm"])
def test_a_wrong_selection_changes_the_tokens(family, monkeypatch, capsys):
    monkeypatch.setattr(sfa, "Layer", SelectsTheWorstKeys)
    assert example["main"](["--family", family]) == 1
    assert "The tokens differ." in capsys.readouterr().err


@pytest.mark.parametrize("mask", [[[1, 1, 1], [1, 1, 1]], [[0, 1, 1]]], ids=["two requests", "padding"])
def test_what_the_example_cannot_serve_is_refused(mask):
    model = example["random_model"]("deepseek")
    example["use_sparse_attention"](model, 8)
    mask = torch.tensor(mask)
    with pytest.raises(ValueError, match="one request without padding"):
        model.generate(5 * mask, attention_mask=mask, max_new_tokens=1)


def test_a_folder_without_a_model_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        example["main"](["--checkpoint", str(tmp_path)])
    assert f"{tmp_path} has no config.json" in capsys.readouterr().err
