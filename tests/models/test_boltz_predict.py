"""The `boltz predict` command, from its input files to its structures, with a small random checkpoint."""

import os
import pickle
import socket
from unittest import mock

import numpy as np
import pytest
import torch
from helpers.proteins import CHUNK, FAMILIES, SEQUENCE
from helpers.support import BF16, DEVICE, FLOOR, assert_as_accurate
from protein_cases import TINY, boltz2_arguments

import fusepass

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

LENGTHS = (CHUNK - 1, CHUNK + 3)


def write_residues(folder):
    """The standard residues, which the command would download. Their atoms are where RDKit draws them."""
    from boltz.data import const
    from rdkit import Chem
    from rdkit.Chem import AllChem

    folder.mkdir(parents=True)
    Chem.SetDefaultPickleProperties(Chem.PropertyPickleOptions.AllProps)
    for name in const.canonical_tokens:
        residue = Chem.MolFromSequence(const.prot_token_to_letter["ALA" if name == "UNK" else name])
        for atom in residue.GetAtoms():
            atom.SetProp("name", atom.GetPDBResidueInfo().GetName().strip())
        AllChem.Compute2DCoords(residue)
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(residue))


def write_inputs(folder):
    """For each length, a protein with an MSA of its own."""
    (folder / "inputs").mkdir()
    for tokens in LENGTHS:
        sequence, msa = SEQUENCE[:tokens], folder / f"{tokens}.a3m"
        msa.write_text(f">query\n{sequence}\n>other\n{sequence[::-1]}\n")
        (folder / f"inputs/n{tokens}.fasta").write_text(f">A|protein|{msa}\n{sequence}\n")


@pytest.fixture
def predict(tmp_path, monkeypatch, any_device_autocast):
    """`predict(name, *options)` runs the command, and gives the trunk's `s` and `z` that it wrote for each length."""
    pytest.importorskip("rdkit.Chem.AllChem")
    main, arguments = pytest.importorskip("boltz.main"), boltz2_arguments(TINY)
    monkeypatch.setattr(main, "download_boltz2", lambda cache: None)
    monkeypatch.setattr(socket.socket, "connect", lambda *args: pytest.fail("the command tried to use the network"))
    monkeypatch.setattr("boltz.data.const.chunk_size_threshold", CHUNK)
    # The command overrides these two of the checkpoint's settings with the published sizes.
    monkeypatch.setattr(main, "PairformerArgsV2", lambda: arguments["pairformer_args"])
    monkeypatch.setattr(main, "MSAModuleArgs", lambda **options: arguments["msa_args"] | options)
    monkeypatch.setattr(main, "asdict", lambda args: args if isinstance(args, dict) else vars(args))
    weights = FAMILIES["boltz2"].build(True).state_dict()
    training = dict.fromkeys(["max_lr", "weight_decay", "diffusion_multiplicity", "recycling_steps"], 0)
    arguments["training_args"] = pytest.importorskip("lightning_fabric.utilities").AttributeDict(training)
    checkpoint = {"state_dict": weights, "hyper_parameters": arguments, "pytorch-lightning_version": "2.5.0"}
    torch.save(checkpoint, tmp_path / "random.ckpt")
    write_residues(tmp_path / "cache/mols")
    write_inputs(tmp_path)

    def run(name, *options):
        paths = {"--cache": "cache", "--checkpoint": "random.ckpt", "--out_dir": name}
        command = ["predict", str(tmp_path / "inputs"), *(f"{flag}={tmp_path / path}" for flag, path in paths.items())]
        command += ["--recycling_steps=1", "--sampling_steps=2", "--num_workers=0", "--seed=0", "--write_embeddings"]
        command += ["--preprocessing-threads=1", f"--accelerator={DEVICE.replace('cuda', 'gpu')}", *options]
        with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):  # for the `AttributeDict`
            main.cli(command, standalone_mode=False)
        folder, results = tmp_path / name / "boltz_results_inputs/predictions", []
        for tokens in LENGTHS:
            structure = (folder / f"n{tokens}/n{tokens}_model_0.cif").read_text()
            assert structure.count(" CA ") == tokens and " nan " not in structure
            with np.load(folder / f"n{tokens}/embeddings_n{tokens}.npz") as embeddings:
                results += [torch.from_numpy(embeddings[key]) for key in "sz"]
        return results

    return run


def test_boltz_predict(predict, graphs, monkeypatch):
    """The command runs under bf16 autocast, so the same in float32 stands for the truth."""
    from boltz import main

    expected, load, trainer = predict("plain", "--no_kernels"), main.Boltz2.load_from_checkpoint, main.Trainer
    with monkeypatch.context() as patch:
        patch.setattr(main, "Trainer", lambda **options: trainer(**options | {"precision": 32}))
        truths = predict("float32", "--no_kernels")
    monkeypatch.setattr(main.Boltz2, "load_from_checkpoint", lambda *a, **kw: fusepass.compile_blocks(load(*a, **kw)))
    with fusepass.record() as report:
        results = predict("fusepass")
    for result, eager, truth in zip(results, expected, truths, strict=True):
        assert_as_accurate(result, eager, truth, FLOOR[BF16])
    assert not report.declined
    assert set(graphs) == {
        ("PairformerNoSeqLayer", 2, 2),
        ("PairformerLayer", 2, 3),
        ("DiffusionTransformerLayer", 0, 1),
        ("Transition", 0, 0),
    }
