"""An op library and a device type. paradev finds both through their entry points."""
