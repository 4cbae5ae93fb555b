from paradev.ops.plugins.registration import define_op as define_op  # SHIM
