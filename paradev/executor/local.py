from paradev.executor.op_queue import Executor as Executor  # SHIM
