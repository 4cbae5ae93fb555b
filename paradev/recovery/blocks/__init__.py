"""Partitioned state: fields of a State that are cut into a fixed set of blocks.

views      `Blocks` and `Tiles`, which the user holds
field      their inside on one rank: its own blocks, and their stored form
keys       what a key may be, and which rank owns which
layout     how tiles fit together
dealing    giving each rank its blocks
gathering  bringing all to one rank
shards     telling blocks from other shards of a sum
exchange   messages from block to block
halos      surrounding each tile with its neighbours' edges
recycling  reusing the memory of the blocks that a step has replaced
"""
