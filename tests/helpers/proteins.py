"""Small random models from the published packages, each with a prediction as its own predict path makes it.

A builder takes `kernels`: whether the model is told to call its own kernels, as it is by default. It skips the test if
the package is absent. Every chunk size and threshold that can be set is `CHUNK`.
"""

import copy
import sys
import types
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from protein_cases import DIFFUSION, STEERING, TINY, boltz2, boltz2_arguments, boltz_features, randomize
from torch import nn
from torch.nn.functional import one_hot

from helpers.support import DEVICE

CHUNK = 8
SEQUENCE = "MKTAYIAKQRQISF"


class Family(NamedTuple):
    build: Callable[[bool], nn.Module]
    inputs: Callable[[int], dict]  # for so many tokens
    predict: Callable[[nn.Module, dict], dict]  # gives the results that are compared


def _picked(results, *names):
    return {name: results[name] for name in names}


def _boltz2(kernels):
    pytest.importorskip("boltz.model.models.boltz2")
    return boltz2(TINY, DEVICE, kernels)


def _boltz1(kernels):
    module, shared = pytest.importorskip("boltz.model.models.boltz1"), boltz2_arguments(TINY)
    taken = [name for name in shared if name.startswith(("atom", "token")) or name.endswith("_args")]
    arguments = _picked(shared, *taken) | {
        "atom_feature_dim": 389,
        "embedder_args": _picked(shared["embedder_args"], "atom_encoder_depth", "atom_encoder_heads"),
        "confidence_model_args": {"use_s_diffusion": True, "confidence_args": {}},
        "diffusion_process_args": DIFFUSION | {"use_inference_model_cache": True},
        "steering_args": STEERING,
    }
    del arguments["template_args"]
    confidence = {"confidence_prediction": True, "confidence_imitate_trunk": True, "alpha_pae": 1.0}
    return randomize(module.Boltz1(**arguments, **confidence, num_bins=64, use_kernels=kernels)).to(DEVICE)


def _boltz1_inputs(tokens):
    features = boltz_features(TINY, tokens, DEVICE)
    pockets = one_hot(features["mol_type"], 4)
    return features | {"msa": one_hot(features["msa"], features["res_type"].shape[-1]), "pocket_feature": pockets}


def _boltz_predict(model, features):
    with torch.inference_mode(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("boltz.data.const.chunk_size_threshold", CHUNK)
        return _picked(model.predict_step(features, 0), "s", "z", "coords", "plddt", "pae")


def _layer_norm_extension():
    """Stands in for the CUDA extension that Protenix would build on import. Dynamo can trace neither."""

    def passes(has_weight, has_bias):
        def affine(given):
            given = list(given)
            return [given.pop(0) if has else None for has in (has_weight, has_bias)]

        def forward(x, shape, *rest):
            with torch.autocast(x.device.type, enabled=False):
                return torch.native_layer_norm(x, shape, *affine(rest), rest[-1])

        def backward(grad, mean, rstd, x, shape, *rest):
            wanted = [True, has_weight, has_bias]
            return torch.ops.aten.native_layer_norm_backward(grad, x, shape, mean, rstd, *affine(rest), wanted)

        return {"forward": forward, "backward": backward}

    extension = types.ModuleType("fast_layer_norm_cuda_v2")
    for at, variant in enumerate(("none", "with_bias", "with_weight", "with_both")):
        for name, function in passes(*map(bool, divmod(at, 2))).items():
            setattr(extension, f"{name}_{variant}_affine", torch.compiler.disable(function))
    return extension


def _protenix(kernels):
    sys.modules.setdefault("fast_layer_norm_cuda_v2", _layer_norm_extension())
    module = pytest.importorskip("protenix.model.protenix")
    from configs.configs_base import configs as base
    from configs.configs_inference import inference_configs
    from protenix.config import parse_configs

    msa = {"enable": True, "sample_cutoff": {"train": 3, "test": 3}, "min_size": {"train": 3, "test": 3}}
    config = copy.deepcopy(base | inference_configs) | {"data": {"msa": msa}, "enable_tf32": False}
    config |= {"c_s": 32, "c_z": 32, "c_token": 32, "c_s_inputs": 97, "c_atom": 32, "hidden_scale_up": True}
    config |= {} if kernels else {"triangle_multiplicative": "torch", "triangle_attention": "torch"}
    config["sample_diffusion"] |= {"N_step": 1, "N_sample": 2}
    config["infer_setting"] |= {"chunk_size": 2, "chunk_size_thresholds": {str(CHUNK): -1, "100": 4}}
    model = config["model"]
    model["N_cycle"] = 1
    for part in ("template_embedder", "msa_module", "pairformer", "confidence_head"):
        model[part]["n_blocks"] = 1
    model["template_embedder"]["c"] = 32
    model["diffusion_module"] |= {"c_token": 32, "transformer": {"n_blocks": 1, "n_heads": 2}}
    for part in ("atom_encoder", "atom_decoder"):
        model["diffusion_module"][part]["n_blocks"] = 1
    model = module.Protenix(parse_configs(config, fill_required_with_null=True))
    del model.input_embedder.atom_attention_encoder.atom_transformer.diffusion_transformer.blocks[1:]
    return randomize(model).to(DEVICE)


def _all_atom_inputs(tokens, elements):
    """What Protenix and OpenFold3 name alike, without a batch axis, and the token of each atom. Each token has 8."""
    torch.manual_seed(tokens)
    index, msa = torch.arange(tokens), torch.randint(20, (3, tokens))
    chain, owner = (index >= tokens // 2).long(), index.repeat_interleave(8)
    return owner, {
        **{"token_index": index, "residue_index": index, "asym_id": chain, "entity_id": chain, "sym_id": 0 * index},
        **{"restype": one_hot(msa[0], 32).float(), "profile": one_hot(msa, 32).float().mean(0), "msa": msa},
        **{"has_deletion": (msa < 3).float(), "deletion_value": (msa < 3) / 2, "deletion_mean": torch.rand(tokens)},
        **{"token_bonds": torch.zeros(tokens, tokens), "ref_pos": torch.randn(len(owner), 3), "ref_space_uid": owner},
        **{"ref_mask": torch.ones(len(owner)), "ref_charge": torch.zeros(len(owner))},
        "ref_element": one_hot(torch.randint(6, 9, owner.shape), elements).float(),
        "ref_atom_name_chars": one_hot(torch.randint(64, (len(owner), 4)), 64).float(),
    }


def _protenix_inputs(tokens):
    owner, features = _all_atom_inputs(tokens, 128)
    within, pairs = torch.arange(len(owner)) % 8, (1, tokens, tokens)
    features |= {
        **{"atom_to_token_idx": owner, "atom_to_tokatom_idx": within, "distogram_rep_atom_mask": within == 1},
        **{"has_frame": torch.ones(tokens).long(), "is_ligand": 0 * owner, "template_aatype": features["msa"][:1]},
        **{"template_distogram": torch.rand(*pairs, 39), "template_unit_vector": torch.randn(*pairs, 3)},
        **dict.fromkeys(["template_pseudo_beta_mask", "template_backbone_frame_mask"], torch.ones(pairs)),
    }
    return {name: tensor.to(DEVICE) for name, tensor in features.items()}


def _protenix_predict(model, features):
    trunk = {}
    with model.pairformer_stack.register_forward_hook(lambda *call: trunk.update(zip("sz", call[2], strict=True))):
        results = model(features, None, None, mode="inference")[0]
    return trunk | _picked(results, "coordinate", "plddt", "pae")


def _openfold3(kernels):
    module = pytest.importorskip("openfold3.projects.of3_all_atom.model")
    from openfold3.projects.of3_all_atom.config.model_config import model_config

    def shrink(part):
        for name, value in part.items():
            if hasattr(value, "items") and name != "linear_init_params":
                shrink(value)
            elif name in sizes and value is not None:
                part[name] = sizes[name]

    widths = "c_s c_z c_m c_t c_atom c_token c_hidden c_hidden_mul c_hidden_pair_att c_hidden_pair_bias"
    sizes = dict.fromkeys(f"{widths} c_hidden_tri_att c_hidden_tri_mul".split(), 16)
    sizes |= dict.fromkeys(["no_blocks", "no_heads", "no_heads_pair", "no_heads_pair_bias", "no_heads_msa"], 1)
    sizes |= {"c_s_input": 81, "num_recycles": 0, "no_full_rollout_samples": 2, "no_full_rollout_steps": 1}
    config = copy.deepcopy(model_config)
    shrink(config.architecture)
    memory = config.settings.memory.eval
    memory.chunk_size, memory.per_sample_token_cutoff, memory.use_triton_triangle_kernels = CHUNK, CHUNK, kernels
    return randomize(module.OpenFold3(config)).to(DEVICE)


def _openfold3_inputs(tokens):
    owner, features = _all_atom_inputs(tokens, 119)
    zeros, ones = torch.zeros(tokens).long(), torch.ones(tokens)
    features |= {
        **dict.fromkeys(["is_dna", "is_rna", "is_ligand", "is_atomized"], zeros),
        **{"is_protein": zeros + 1, "cyclic_mask": zeros.bool(), "token_mask": ones, "atom_mask": features["ref_mask"]},
        **{"start_atom_index": 8 * torch.arange(tokens), "num_atoms_per_token": zeros + 8},
        **{"atom_to_token_index": owner, "msa_mask": ones.repeat(3, 1), "num_paired_seqs": torch.tensor(1)},
        **dict.fromkeys(["template_pseudo_beta_mask", "template_backbone_frame_mask"], ones.repeat(2, 1)),
        **{"template_restype": features["msa"][:2], "template_pseudo_beta_coords": 10 * torch.randn(2, tokens, 3)},
        "template_frame_atom_coords": 10 * torch.randn(2, tokens, 3, 3),
    }
    return {name: tensor[None].to(DEVICE) for name, tensor in features.items()}


def _openfold3_predict(model, features):
    with torch.inference_mode():
        results = model(features)[1]
    return _picked(results, "si_trunk", "zij_trunk", "atom_positions_predicted", "plddt_logits", "pae_logits")


def _esmfold(kernels):
    from transformers import EsmConfig, EsmForProteinFolding
    from transformers.models.esm.configuration_esm import get_default_vocab_list

    structure = {"sequence_dim": 16, "pairwise_dim": 16, "resnet_dim": 16, "num_heads_ipa": 2, "num_blocks": 1}
    trunk = {"num_blocks": 2, "sequence_state_dim": 32, "pairwise_state_dim": 16, "pairwise_head_width": 16}
    trunk |= {"max_recycles": 1, "chunk_size": CHUNK, "structure_module": structure}
    config = EsmConfig(
        **{"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2},
        **{"vocab_size": 33, "vocab_list": get_default_vocab_list(), "pad_token_id": 1, "mask_token_id": 32},
        **{"position_embedding_type": "rotary", "is_folding_model": True},
        esmfold_config={"trunk": trunk, "fp16_esm": False},
    )
    return randomize(EsmForProteinFolding(config)).to(DEVICE)


def _esmfold_predict(model, inputs):
    return _picked(model.infer(inputs["sequence"]), "s_s", "s_z", "positions", "plddt")


def _esmfold2(kernels):
    module = pytest.importorskip("transformers.models.esmfold2.modeling_esmfold2")
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    atoms = small | {"output_dim": 32}
    config = module.EsmFold2Config(
        **{"hidden_size": 32, "pairwise_hidden_size": 16, "pair_transition_intermediate_size": 32, "chunk_size": CHUNK},
        **{"single_inputs_size": 99, "num_loops": 0, "folding_trunk_num_hidden_layers": 1, "parcae_num_coda_layers": 1},
        **{part: {"num_hidden_layers": 1} for part in ("confidence_head", "lm_encoder")},
        structure_head={"diffusion_module": small | {"atom_encoder": atoms}, "num_diffusion_samples": 2},
        atom_encoder=atoms,
        msa_encoder=small | {"outer_hidden_size": 4},
        esmc_config=small | {"model_type": "esmc", "num_hidden_layers": 2},
    )
    return randomize(module.EsmFold2Model(config)).to(DEVICE)


def _esmfold2_predict(model, inputs):
    results = model.infer_protein(inputs["sequence"], num_sampling_steps=2)
    return _picked(results, "distogram_logits", "sample_atom_coords", "plddt_logits", "pae_logits")


def _sequence(tokens):
    return {"sequence": SEQUENCE[:tokens]}


FAMILIES = {
    "boltz1": Family(_boltz1, _boltz1_inputs, _boltz_predict),
    "boltz2": Family(_boltz2, lambda tokens: boltz_features(TINY, tokens, DEVICE), _boltz_predict),
    "protenix": Family(_protenix, _protenix_inputs, _protenix_predict),
    "openfold3": Family(_openfold3, _openfold3_inputs, _openfold3_predict),
    "esmfold": Family(_esmfold, _sequence, _esmfold_predict),
    "esmfold2": Family(_esmfold2, _sequence, _esmfold2_predict),
}
