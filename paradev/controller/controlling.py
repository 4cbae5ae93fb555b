from paradev.controller.control import control as control  # SHIM
