"""Steps that survive a failure: the State, the loop that runs it, and the spares that join it.

state, step    what the user holds
loop           runs each action of the agenda through `transactions`, which commit on all or none
journal        undoes a step in place
replicas       copies, compares and saves the state, in the plain form that `flat` gives it
resume         chooses and checks the checkpoint to go on from
parts          saves and loads the blocks, each rank its own
loading        `load_checkpoint`, which needs no State and no device
mapping        `device.map`, which survives a failure without a State
objects, hooks what an adapter for torch must do
"""
