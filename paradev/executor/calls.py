from paradev.executor.packing import RUN as RUN  # SHIM
