"""Loop-heavy PyTorch programs, and a runner that checks and times finegrad on them."""
