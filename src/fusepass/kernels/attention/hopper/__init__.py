"""Gluon kernels for Hopper, which stand in for the portable ones in plain, causal, masked and biased attention.

There is one program for each processor. In it, one producer warp copies tiles into shared memory by TMA. Each consumer
warpgroup, whose number is `G`, owns 64 rows and runs at its own pace, so one's softmax overlaps another's products.

`selection` decides which calls they can take, `config` where that pays, and `launch` makes their arguments. Only those
three can be imported without Gluon. `forward`, `triangle` and `backward` have the kernels for half precision, and
`split_fp16` those for float32. `tile_scheduler` assigns the tiles and `mailbox` announces them, `masks` chooses their
blocks, `smem` copies those, and `mma` multiplies them.
"""
