"""The numbers by which a process is known. Its name in a cluster is a `config.layout.TaskId`.

They are aliases, since a `NewType` would cost a call wherever one is computed.
"""

from typing import TypeAlias

Member: TypeAlias = int
"""A process's rank in the world at launch. It never changes, and the supervisor knows no other."""

Peer: TypeAlias = int
"""A process's rank in the communicator of a hub. It never changes, and messages go to it."""

Rank: TypeAlias = int
"""A process's place in one device. It changes when the device shrinks or admits a spare."""

Seat: TypeAlias = int
"""A process's region in its host's segment of shared memory. It lasts as long as the device."""
