"""The accelerator's command, rehearsed at tiny sizes. No speed is asserted."""

import json
import os
import subprocess
import sys

import pytest

from tests.runs import ROOT


@pytest.mark.peers
def test_every_stage_of_the_accelerator_command_runs(tmp_path):
    out = tmp_path / "results.json"
    arguments = [sys.executable, ROOT / "benchmarks/accelerator.py", "--tiny", "--out", out]
    subprocess.run(arguments, check=True, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"})
    results = json.loads(out.read_text())
    assert "test_fused_kernel_equals_reference" in results["tests"]["output"]
    assert results["kernels"]["milliseconds"][0]["auto"] == "xla"
    assert all("our_ratio" in results[shape]["pytorch_eager"] for shape in ("base", "gpt2"))
    assert "our_ratio" in results["search"]["hugging_face"]
    assert results["multi30k"]["test"]["examples"] == 500
    assert all(results[name]["resumes_bit_for_bit"] is True for name in ("resume", "exact"))
