from paradev.core.dispatch import Interpreter as Interpreter  # SHIM
from paradev.core.dispatch import Use as Use  # SHIM
from paradev.core.dispatch import active as active  # SHIM
from paradev.core.dispatch import onlookers as onlookers  # SHIM
from paradev.core.dispatch import push as push  # SHIM
from paradev.core.dispatch import refuse_in_trace as refuse_in_trace  # SHIM
from paradev.core.dispatch import remove as remove  # SHIM
from paradev.core.dispatch import under as under  # SHIM
