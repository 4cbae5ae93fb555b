"""The settings of a device, and the protobuf messages in which users may give them.

Only `messages` and `parsing` import protobuf, and they are loaded when a message is first met.
"""
