"""DDP, FSDP2 and DTensor: on two gloo ranks over loopback, or on one NCCL rank where there is a GPU."""

import json
import subprocess
import sys
from collections import Counter

import pytest
import torch
from helpers.paths import with_helpers
from helpers.support import DEVICE

pytestmark = pytest.mark.slow

RANKS = 1 if DEVICE == "cuda" else 2


def launch(folder, *scenarios):
    """Gives each scenario's outcome. The ranks check the values themselves, and must agree on the sites."""
    environment = with_helpers() | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    commands = (
        [sys.executable, "-m", "helpers.ranks", str(rank), str(RANKS), folder, *scenarios] for rank in range(RANKS)
    )
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=1200) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]
    for name in scenarios:
        for outcomes in ranks:
            assert outcomes[name]["error"] is None, f"{name}: {outcomes[name]['error']}"
            assert outcomes[name]["fused"] == ranks[0][name]["fused"]
    return ranks[0]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_every_site_fuses_and_the_gradients_are_one_processs(tmp_path, wrapper):
    outcome = launch(tmp_path, wrapper)[wrapper]
    assert Counter(outcome["fused"]) == dict.fromkeys(["trimul", "attention", "conv1d", "var_mean", "segments"], 2)
    assert not outcome["declined"]


def test_ddp_trains_on_after_verify(tmp_path):
    assert launch(tmp_path, "verified ddp")["verified ddp"]["fused"] == ["attention"]


def test_dtensors_fuse_on_their_shards(tmp_path):
    scenarios = ["tensor parallel", "attention by batch", "attention by head", "conv1d by batch", "conv1d by channel"]
    scenarios += ["mlp by token"]
    scenarios += ["attention by head, in a batch"] * (torch.__version__ >= "2.14")  # before, torch's matmul raises
    for name, outcome in launch(tmp_path, *scenarios).items():
        assert (outcome["fused"], outcome["declined"]) == ([name.split()[0].replace("tensor", "attention")], []), name


@pytest.mark.skipif(RANKS == 1, reason="one rank holds every shard")
def test_other_placements_decline_and_stay_right_also_on_a_warm_start(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    reasons = {
        "attention by key": "moves data between ranks",
        "attention by channel": "moves data between ranks",
        "attention of partial sums": "Partial",
        "mlp by hidden channel": "Partial",
        "attention by uneven batch": "unevenly",
    }
    for name, outcome in launch(tmp_path, *reasons).items():
        assert not outcome["fused"] and reasons[name] in outcome["declined"][0], name
    (warm := tmp_path / "warm").mkdir()
    launch(warm, "attention by key")
