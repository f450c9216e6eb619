"""Inference of how to unpack a user's batches, call their model and interpret its output.

`adapter_inference.infer_adapter` builds a `ModelAdapter` in three stages:

1. Trace `validation_step`: its module calls (`step_tracer`) and its losses (`loss_tracer`).
2. Find a call that reproduces the traced output on a replica (`call_inference`, `call_spec`).
3. Infer the task and the labels (`task_inference`, `spec_candidates`): from a traced loss, or else from the
   gradients of training steps (`gradient_tracer`, `gradient_checks`), or else from the labels alone.
"""
