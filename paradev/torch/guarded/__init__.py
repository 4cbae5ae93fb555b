"""Torch and its libraries under `--guard`.

`paradev_autoload.guarded` calls a module's `adapt` when the script has imported its library.
"""
