"""The Fisher form, computed exactly for a batch, in most layers without per-sample weight gradients.

With logits z, p = softmax(z), entropy H and J = ∂z/∂θ:

    g = -∂H/∂z        v = Jᵀ g        u = J v        F = Var_p[u]

The passes start from the unit vector ĝ = g/‖g‖ and give û; the norm is added back in log space.
J Jᵀ is a sum over parameters, and therefore over layers. It is evaluated in three passes (`strategies`):

1. The forward pass records each layer's input (`recorder`, `rules`).
2. The backward pass from ĝ gives `grad_output`, the gradient at each layer's output.
3. The tangent pass differentiates the backward pass. From its input and `grad_output`, each layer computes
   the JVP of its output along its own weights' per-sample gradient (`weight_terms`, `per_sample_gradients`).
   The layers' input Jacobians propagate these tangents to the logits (`jacobians`).
"""
