"""An optimiser whose state is cut among the ranks.

optimizer  `ShardedOptimizer`, and what the ranks tell each other in its step
pieces     cutting parameters, updating the pieces of some blocks, and joining their state
trial      finding out whether an optimiser gives the same on pieces
"""

from torch.utils.weak import WeakIdKeyDictionary

devices = WeakIdKeyDictionary()
"""By parameter, the device over which a DataParallel averages its gradients."""
