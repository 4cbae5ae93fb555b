# SHIM
from paradev.transport.channels import Channel as Channel
from paradev.transport.channels import SoloChannel as SoloChannel
from paradev.transport.channels import Streams as Streams
