from paradev.controller.connections import CONTROLLER as CONTROLLER  # SHIM
from paradev.controller.connections import LostArrays as LostArrays  # SHIM
from paradev.controller.connections import Receiver as Receiver  # SHIM
from paradev.controller.connections import warn_of_severance as warn_of_severance  # SHIM
