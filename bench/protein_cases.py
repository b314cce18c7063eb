"""Boltz-2 from its own package, with random weights and features, for bench/proteins.py and tests/models/."""

from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot


class Size(NamedTuple):
    """Boltz-2's widths and depths. The defaults are the published model's."""

    single: int = 384
    pair: int = 128
    atom: int = 128
    template: int = 64
    msa: int = 64
    heads: int = 16  # of the single track and of the token transformer
    pair_heads: int = 4
    pair_head_width: int = 32
    trunk_blocks: int = 64
    msa_blocks: int = 4
    template_blocks: int = 2
    confidence_blocks: int = 8
    token_layers: int = 24
    atom_layers: int = 3
    window: tuple[int, int] = (32, 128)  # an atom layer's queries and keys
    recycles: int = 3
    steps: int = 200
    sequences: int = 1024  # in the MSA


PUBLISHED = Size()
TINY = Size(32, 16, 16, 16, 8, 2, 1, 16, 1, 1, 1, 1, 2, 1, window=(32, 64), recycles=1, steps=2, sequences=3)

# What `boltz predict` passes in place of the checkpoint's values.
DIFFUSION = {"sigma_min": 1e-4, "alignment_reverse_diff": True, "synchronize_sigmas": True}
STEERING = {
    "fk_steering": False,
    "physical_guidance_update": False,
    "contact_guidance_update": True,
    "num_gd_steps": 20,
}


def randomize(model: nn.Module) -> nn.Module:
    """Draws every parameter, since these models start their output layers at zero. A layer keeps the scale."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        mean, std = (0, parameter.shape[-1] ** -0.5) if parameter.ndim > 1 else (float(name.endswith("weight")), 0.1)
        nn.init.normal_(parameter, mean, std)
    return model.eval()


def boltz2_arguments(size: Size) -> dict[str, Any]:
    """The hyperparameters, as a checkpoint holds them."""
    pair = {"pairwise_num_heads": size.pair_heads, "pairwise_head_width": size.pair_head_width}
    stack = pair | {"num_heads": size.heads, "dropout": 0.0, "v2": True}
    atom_heads = max(1, size.atom // 32)
    atoms = {"atom_encoder_depth": size.atom_layers, "atom_encoder_heads": atom_heads}
    flags = ["add_method_conditioning", "add_modified_flag", "add_cyclic_flag", "add_mol_type_feat"]
    return {
        **{"token_s": size.single, "token_z": size.pair, "atom_s": size.atom, "atom_z": 16, "atom_feature_dim": 388},
        **{"atoms_per_window_queries": size.window[0], "atoms_per_window_keys": size.window[1], "num_bins": 64},
        **{"training_args": {}, "validation_args": {}, "diffusion_loss_args": {}, "validate_structure": False},
        **dict.fromkeys(["bond_type_feature", "cyclic_pos_enc", "fix_sym_check", "predict_bfactor"], True),
        **{"use_templates": True, "use_templates_v2": True, "alpha_pae": 1.0},
        "embedder_args": atoms | dict.fromkeys(flags, True),
        "template_args": pair | {"template_dim": size.template, "template_blocks": size.template_blocks},
        "msa_args": pair | {"msa_s": size.msa, "msa_blocks": size.msa_blocks, "msa_dropout": 0.0, "z_dropout": 0.0},
        "pairformer_args": stack | {"num_blocks": size.trunk_blocks},
        "score_model_args": {
            **atoms,
            **{"atom_decoder_depth": size.atom_layers, "atom_decoder_heads": atom_heads},
            **{"token_transformer_depth": size.token_layers, "token_transformer_heads": size.heads},
            **{"conditioning_transition_layers": 2, "dim_fourier": 256},
        },
        "confidence_model_args": {
            **dict.fromkeys(["add_s_to_z_prod", "add_s_input_to_s", "add_z_input_to_z"], True),
            "pairformer_args": stack | {"num_blocks": size.confidence_blocks},
            "confidence_args": {"use_separate_heads": True},
        },
        "diffusion_process_args": DIFFUSION,
        "steering_args": STEERING,
        "predict_args": {
            **{"recycling_steps": size.recycles, "sampling_steps": size.steps},
            **{"diffusion_samples": 1, "max_parallel_samples": 5, "keys_dict_out": ["pdistogram"]},
        },
    }


def boltz2(size: Size, device: str, kernels: bool) -> nn.Module:
    """The model. With `kernels` it calls cuEquivariance, as it does by default."""
    from boltz.model.layers import initialize
    from boltz.model.models.boltz2 import Boltz2

    with torch.device(device), mock.patch.object(initialize, "trunc_normal_init_"):  # which takes SciPy a minute
        return randomize(Boltz2(**boltz2_arguments(size), use_kernels=kernels).to(device))


def boltz_features(size: Size, tokens: int, device: str) -> dict[str, Tensor]:
    """Two protein chains with an MSA and one template, and about eight atoms for each residue."""
    from boltz.data import const

    torch.manual_seed(tokens)
    index, zeros, counts = torch.arange(tokens), torch.zeros(tokens, dtype=torch.long), torch.randint(4, 13, (tokens,))
    chain, first_atom, owner = (index >= tokens // 2).long(), counts.cumsum(0) - counts, index.repeat_interleave(counts)
    atoms = -(-len(owner) // size.window[0]) * size.window[0]
    is_atom = torch.arange(atoms) < len(owner)
    owner = nn.functional.pad(owner, (0, atoms - len(owner)))
    msa = torch.randint(2, 22, (size.sequences, tokens))
    residues, deletions = one_hot(msa[0], const.num_tokens), torch.rand(msa.shape) * (torch.rand(msa.shape) < 0.1)
    backbone = (2.2 * torch.randn(1, tokens, 3)).cumsum(1)
    contacts = one_hot(zeros.expand(tokens, -1) + 1, len(const.contact_conditioning_info))
    features = {
        **{"token_index": index, "residue_index": index - chain * (tokens // 2), "asym_id": chain, "entity_id": chain},
        **dict.fromkeys(["sym_id", "mol_type", "modified", "method_feature"], zeros),
        **{"res_type": residues, "cyclic_period": zeros.float(), "token_pad_mask": torch.ones(tokens)},
        **{"token_bonds": torch.zeros(tokens, tokens, 1), "type_bonds": zeros.repeat(tokens, 1)},
        **{"contact_conditioning": contacts, "contact_threshold": torch.zeros(tokens, tokens)},
        **{"contact_pair_index": torch.zeros(2, 0).long(), "contact_union_index": zeros[:0]},
        **{"contact_negation_mask": zeros[:0].bool(), "contact_thresholds": torch.zeros(0)},
        **{"msa": msa, "msa_mask": torch.ones_like(msa), "msa_paired": torch.zeros(msa.shape)},
        **{"has_deletion": deletions > 0, "deletion_value": deletions, "deletion_mean": deletions.mean(0)},
        "profile": one_hot(msa, const.num_tokens).float().mean(0),
        **{"ref_pos": 2 * torch.randn(atoms, 3), "ref_charge": torch.zeros(atoms), "ref_space_uid": owner},
        "ref_element": one_hot(torch.randint(6, 9, (atoms,)), const.num_elements),
        "ref_atom_name_chars": one_hot(torch.randint(64, (atoms, 4)), 64),
        **{"atom_pad_mask": is_atom.float(), "atom_to_token": one_hot(owner, tokens) * is_atom[:, None]},
        **{"token_to_rep_atom": one_hot(first_atom + 1, atoms), "frames_idx": first_atom[:, None] + torch.arange(3)},
        **{"template_restype": residues[None], "visibility_ids": chain[None].float()},
        **dict.fromkeys(["template_mask", "template_mask_cb", "template_mask_frame"], torch.ones(1, tokens)),
        **{"template_ca": backbone, "template_frame_t": backbone, "template_cb": backbone + torch.randn(1, tokens, 3)},
        "template_frame_rot": torch.linalg.qr(torch.randn(1, tokens, 3, 3)).Q,
    }
    return {name: tensor[None].contiguous().to(device) for name, tensor in features.items()}
