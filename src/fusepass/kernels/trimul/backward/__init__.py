"""The backward, from x and from the a, b and t that the forward saved. Norms, layers and gates are recomputed.

    first half     out_gate_bwd, wgrad (Wo), layer_norm_bwd (to dt), bmm_bwd (to da and db), wgrad_reduce
    second half    in_gate_bwd, wgrad (the other five layers), layer_norm_bwd (to dx), wgrad_reduce

Each kernel's name starts with `fusepass_trimul_`. `halves` joins the stages, and `tiles` holds their launch rules.
Gradients of layers' results are contiguous [pairs, width] matrices in the model's dtype. All sums are in a fixed order.
"""
