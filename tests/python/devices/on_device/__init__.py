"""Calls whose tensors are on a GPU. With FINEGRAD_STAND_IN=1 they run on a stand-in for one."""
