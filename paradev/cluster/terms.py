# SHIM
from paradev.cluster.device_config import DeviceConfig

Terms = DeviceConfig
