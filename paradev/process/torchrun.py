# SHIM
from paradev.process.launch import check_world as check_world
from paradev.process.launch import environment_at_start as environment_at_start
