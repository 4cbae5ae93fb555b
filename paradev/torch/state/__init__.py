"""What a State and its steps do about torch. `recovery` loads `objects` and `steps` as adapters.

contents    a tensor, a generator or a state dict, to plain values and back
attributes  what a module has beyond its state dict
aliases     tensors that share memory
frozen      weights that need no copy for a rollback
objects     the adapter that puts those four together, to undo, copy and save torch's objects
shards      gradients, buffers and random numbers within `step.sum`
ddp         DistributedDataParallel, for which a loop stands in
steps       the adapter that watches what a step depends on beyond the State
"""
