"""The backward, from x and from the a, b and t that the forward saved. Norms, layers and gates are recomputed.

    first half     ungate_output, weigh (Wo), unnormalize (to dt), uncontract (to da and db), add_up
    second half    ungate_sides, weigh (the other five layers), unnormalize (to dx), add_up

`halves` joins the stages, and `tiles` holds their launch rules. Gradients of layers' results are contiguous
[pairs, width] matrices in the model's dtype. All sums are in a fixed order.
"""
