"""The check of many architectures, on two of them."""

import json
import os
import subprocess
import sys

import pytest
from helpers.paths import ROOT

# A process of its own, since the workers are forked and inherit the patch. It gives GPT-2 alone a wrong scale.
PLANTED = """
import sys
import architectures, architecture_check

fuse = architecture_check.fuse

def wrongly(module, options):
    if any("c_attn" in node.name for node in module.graph.nodes):
        for node in module.graph.nodes:
            if "scaled_dot_product_attention" in str(node.target):
                node.update_kwarg("scale", 0.18)
        module.recompile()
    return fuse(module, options)

architecture_check.fuse = wrongly
sys.exit(architectures.main())
"""


@pytest.mark.slow
def test_a_wrong_result_is_caught(tmp_path):
    out = tmp_path / "architectures.json"
    command = [sys.executable, "-c", PLANTED, "bert", "gpt2", "--workers=1", "--gradients=0", f"--out={out}"]
    run = subprocess.run(
        command, cwd=ROOT / "bench", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True
    )
    assert run.returncode == 1 and b"1 differs" in run.stdout, run.stderr.decode()
    rows = json.loads(out.read_text("utf-8"))["architectures"]
    assert {name: (row["outcome"], row["missed"]) for name, row in rows.items()} == {
        "bert": ("fuses", 0),
        "gpt2": ("differs", 0),
    }
