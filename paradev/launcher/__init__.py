"""Starts a job of ranks through MPI's launcher, and supervises it to its end.

`launch.launch` is the way in: it takes a `spec.JobSpec` and gives a `spec.JobResult`. The commands
and the pytest plugin call it in their own process, which becomes the job's supervisor. `spawn`
calls it in a process of its own, through `background.py`.

On one host, a job is this tree of processes. `helpers/` holds the code of those in between.

    supervisor ─ launcher parent ─ mpirun ─┬─ rank parent ─ rank (bootstrap, then the script)
                                           └─ rank parent ─ rank

On several hosts, each also has a host agent, which takes the supervisor's place for the rank
parents there. Every agent is started by an mpirun of its own, so one lost host takes no other's.
Agents last as long as the job. They hold their hosts' vaults, as the supervisor does on one host.

    supervisor ─ launcher parent ─ mpirun ┄ host agent

`launch` checks the job. `Launches` runs it, and again after a failure or for a resize, on the hosts
that the `Roster` names. An `Attempt` starts the processes of one launch as `plan` says, and removes
them. Its `Supervisor` hears from them, and does what the `Policy` decides.

Every helper process imports this file, so it imports nothing.
"""
