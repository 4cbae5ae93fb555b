# SHIM
from paradev.transport.topology import Topology

Placement = Topology
