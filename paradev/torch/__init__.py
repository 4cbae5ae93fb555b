"""Data parallel training for PyTorch. Importing this imports torch."""

import paradev_autoload
from paradev.torch.data_parallel import DataParallel
from paradev.torch.step_loader import StepLoader
from paradev.torch.step_stream import StepStream

__all__ = ["DataParallel", "StepLoader", "StepStream"]

paradev_autoload.install()  # for where torch's autoloading is turned off
