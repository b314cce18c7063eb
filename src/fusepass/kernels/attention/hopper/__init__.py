"""Gluon kernels for Hopper, which stand in for the portable ones in the plain, causal and triangle forms.

There is one program for each processor. In it, one warp copies tiles into shared memory by TMA. Each of the other
warpgroups owns 64 rows and runs at its own pace, so that one's softmax overlaps another's products.

`selection` decides which calls they take, and `launch` starts them. `tile_scheduler` assigns the tiles, `pipelines`
passes them between the warps, `fragments` has their forms in registers, and `staging` stores training's results. The
kernels are in `attend`, `query_gradient`, `pair_gradient` and `key_gradients`, and the last three share `rebuilding`.
"""
