# SHIM
from paradev.cluster.tasks import TaskDirectory

Roster = TaskDirectory
